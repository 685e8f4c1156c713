"""Has every host's device run the same steps, in the same order."""

import logging
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from intarsia.serving.device.hosts.group import Group, Notice
from intarsia.serving.engine.step import Computed, Device, Encode, Forward, Sample, Sampled

if TYPE_CHECKING:
    from intarsia.serving.device.jax_device import JaxDevice

logger = logging.getLogger(__name__)


class Relay:
    """Host 0's device. A step is sent before it is run, since running it may wait for the others."""

    def __init__(self, device: Device, group: Group) -> None:
        self._device, self._group = device, group

    def encode(self, step: Encode) -> ArrayLike:
        return self._everywhere("encode", step)

    def look_up(self, ids: np.ndarray) -> ArrayLike:
        return self._everywhere("look_up", ids)

    def forward(self, step: Forward) -> Computed:
        return self._everywhere("forward", step)

    def sample(self, step: Sample) -> Sampled:
        return self._everywhere("sample", step)

    def _everywhere(self, method: str, step: Any) -> Any:
        self._group.send((method, step))
        return getattr(self._device, method)(step)


def run_worker(device: "JaxDevice", group: Group) -> NoReturn:
    """Until host 0 exits. Told to stop, it passes that on, so that host 0 can finish its requests first."""
    with suppress(ValueError):  # not on the main thread
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: group.send(Notice.DRAIN))
    logger.info("Host %d follows host 0", group.rank)
    try:
        while (message := group.receive()) is not Notice.GOODBYE:
            getattr(device, message[0])(message[1])
        device.wait()
    except BaseException as error:  # whatever ends this host, the others must not wait for it
        group.abort(f"A step has failed on host {group.rank}: {error!r:.500}.")
    sys.exit(0)
