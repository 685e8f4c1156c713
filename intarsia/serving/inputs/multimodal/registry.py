"""Sets up all that makes rows of a prompt's media and other data: the model's towers and users' encoders."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from intarsia.model.loading.checkpoint import has_processor
from intarsia.model.towers.built_in import AudioTower
from intarsia.model.towers.encoder import audio_encoder_among
from intarsia.model.towers.user_tower import UserTower
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.engine.client import EngineClient
from intarsia.serving.inputs.multimodal.audio.encoders import AudioEncoder, TowerAudioEncoder, UserAudioEncoder
from intarsia.serving.inputs.multimodal.audio.reader import AudioReader
from intarsia.serving.inputs.multimodal.encoders.on_device import DeviceEncoder
from intarsia.serving.inputs.multimodal.encoders.on_host import HostEncoder
from intarsia.serving.inputs.multimodal.encoders.own_encoder import OwnEncoder
from intarsia.serving.inputs.multimodal.images.reader import ImageReader
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.multimodal.tower_runner import TowerRunner
from intarsia.serving.inputs.multimodal.video.options import read_io_kwargs
from intarsia.serving.inputs.multimodal.video.processor import VideoProcessor
from intarsia.serving.inputs.multimodal.video.reader import VideoReader
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.worker.startup.bootstrap import Setup


@dataclass(frozen=True)
class MultiModalRegistry:
    images: ImageReader | None
    videos: VideoReader | None
    audio: AudioReader | None
    encoders: dict[str, OwnEncoder]
    towers: TowerRunner

    @property
    def media(self) -> dict[str, MediaReader[Any]]:
        return {reader.kind: reader for reader in (self.images, self.videos, self.audio) if reader}

    @property
    def host_encoders(self) -> list[HostEncoder]:
        return [own for own in self.encoders.values() if isinstance(own, HostEncoder)]

    @property
    def largest_host_batch(self) -> int:
        return max((own.largest_batch for own in self.host_encoders), default=1)

    def expect_training(self) -> None:
        """Has each encoder on the host look at its weights before its next input. Call it for each new prompt."""
        for own in self.host_encoders:
            own.expect_training()


def make_registry(
    options: EngineConfig,
    setup: Setup,
    tokenizer: Tokenizer | None,
    started: Future[EngineClient],
    stopped: Future[str],
) -> MultiModalRegistry:
    spec = setup.model.spec
    limits = setup.limits
    encoders: dict[str, OwnEncoder] = {}
    for tower in setup.model.towers:
        if isinstance(tower, UserTower):
            encoders[tower.name] = DeviceEncoder(tower, stopped)
    for encoder in setup.encoders:
        if encoder.on_host:
            encoders[encoder.name] = HostEncoder(encoder, limits, options.encoder_cache_bytes, stopped)

    images = None
    if spec.vision:
        images = ImageReader(spec.vision, setup.folder, tokenizer, options, limits)
    towers = TowerRunner(started)
    read_io_kwargs(options.media_io_kwargs)  # A bad option fails the start, whatever the model takes.
    videos = None
    if spec.video and images:
        processor = None
        if limits.vision_buckets and options.media_limit("video") and has_processor(setup.folder):
            processor = VideoProcessor(spec.video, setup.folder, options, limits, images.known_options)
        videos = VideoReader(spec.video, processor, towers, tokenizer, options, limits)
    audio = None
    if spec.audio or audio_encoder_among(setup.encoders):
        audio = AudioReader(spec.audio, _audio_encoder(options, setup, encoders), tokenizer, options, limits)
    return MultiModalRegistry(images, videos, audio, encoders, towers)


def _audio_encoder(options: EngineConfig, setup: Setup, encoders: dict[str, OwnEncoder]) -> AudioEncoder | None:
    for tower in setup.model.towers:
        if isinstance(tower, AudioTower):
            return TowerAudioEncoder(tower.modality, setup.folder)
    own = audio_encoder_among(setup.encoders)
    if own and options.media_limit("audio"):
        return UserAudioEncoder(encoders[own.name])
    return None
