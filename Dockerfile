# docker build -t intarsia .
# For an accelerator, add --build-arg EXTRAS=cuda,otel or EXTRAS=tpu,otel. jax's packages bring CUDA's libraries.
FROM python:3.12-slim

# The CPU kernels are compiled at the first start. tini passes on a SIGTERM that comes while the model still loads.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=otel
COPY pyproject.toml hatch_build.py README.md LICENSE /src/
COPY intarsia /src/intarsia
RUN pip install --no-cache-dir "/src[$EXTRAS]"

RUN useradd --uid 1000 --create-home intarsia && install --directory --owner intarsia /cache
USER 1000
ENV INTARSIA_CACHE_DIR=/cache/programs HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000

ENTRYPOINT ["tini", "--", "intarsia", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
