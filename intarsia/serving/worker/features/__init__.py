"""The device's side of each feature. `worker/feature.py` has the interface, and `engine/features/` the host's side."""

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.worker.feature import DeviceFeature
from intarsia.serving.worker.features.attention import KeptQueries
from intarsia.serving.worker.features.drafts import Drafts
from intarsia.serving.worker.features.encoders import Encoders
from intarsia.serving.worker.features.hidden_states import Taps
from intarsia.serving.worker.features.hooks import hook_feature
from intarsia.serving.worker.features.kv_prefixes import KVPrefixes
from intarsia.serving.worker.features.latent_steps import LatentSteps
from intarsia.serving.worker.features.lora import Lora
from intarsia.serving.worker.features.masks import TokenMasks
from intarsia.serving.worker.features.steering import Steering
from intarsia.serving.worker.served_model import ServedModel


def device_features(model: ServedModel, limits: Limits) -> tuple[DeviceFeature, ...]:
    """Lists an engine's features in the order in which they act. So a tap sees a layer's input before steering does."""
    features: list[DeviceFeature] = [LatentSteps(model), Taps()]
    if any(limits.heads_by_layer):
        features.append(KeptQueries(model))
    features.append(TokenMasks())
    if limits.encoder_rows or limits.added_width:
        features.append(Encoders(model))
    features.append(Steering(limits.steering_turns, not model.on_gpu, model.tokenwise))
    features += [hook_feature(hook, model.on_gpu, limits.layers) for hook in model.hooks]
    if limits.speculation:
        features.append(Drafts(model, model.drafter, may_skip_drafter=limits.skippable_share > 0))
    if not limits.prefix_refusal:
        features.append(KVPrefixes(model))
    if limits.adapter_slots:
        features.append(Lora(model))
    return (*features, *model.added_features)
