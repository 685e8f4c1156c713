# Checks deploy/kubernetes.yaml against Kubernetes' own schemas, which the package brings along. It needs no cluster.
CLIENT := .venv-kubernetes

test: $(CLIENT)/bin/kubernetes-validate
	$< --strict deploy/kubernetes.yaml

$(CLIENT)/bin/kubernetes-validate:
	$(BIN)/python -m venv $(CLIENT)
	$(CLIENT)/bin/pip install --quiet kubernetes-validate==1.37.0
