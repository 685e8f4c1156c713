"""The host's side of each feature. `sched/feature.py` has the interface, and `worker/features/` the device's side."""

from intarsia.serving.engine.features.attention import AttentionReadout
from intarsia.serving.engine.features.beams import Beams
from intarsia.serving.engine.features.encoders.on_device import DeviceEncoders
from intarsia.serving.engine.features.encoders.on_host import HostEncoders
from intarsia.serving.engine.features.hidden_states import HiddenStateReadout
from intarsia.serving.engine.features.hooks import Hooks
from intarsia.serving.engine.features.kv_prefixes import KVPrefixReadout, KVPrefixWriter
from intarsia.serving.engine.features.latent_steps import LatentSteps
from intarsia.serving.engine.features.logit_options import LogitOptions
from intarsia.serving.engine.features.lora import Lora
from intarsia.serving.engine.features.masks import TokenMasks
from intarsia.serving.engine.features.sessions import Sessions
from intarsia.serving.engine.features.spec_decode.speculator import Speculator
from intarsia.serving.engine.features.steering import SteeringTable
from intarsia.serving.engine.features.streams import Streams

# They are asked in this order. A search must take its results over before any other feature can end one of them.
# A session ends its requests, so it comes after all that collect results.
BUILT_IN_FEATURES = (
    Beams,
    Streams,
    Lora,
    LogitOptions,
    SteeringTable,
    HostEncoders,
    DeviceEncoders,
    LatentSteps,
    KVPrefixWriter,
    KVPrefixReadout,
    Hooks,
    HiddenStateReadout,
    AttentionReadout,
    Sessions,
    Speculator,
    TokenMasks,
)
