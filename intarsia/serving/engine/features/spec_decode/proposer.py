"""Defines the host's side of a source of draft tokens."""

from collections.abc import Mapping, Sequence

from intarsia.serving.engine.request.request import Request


class Proposer:
    """A proposer overrides `draft`, and whichever other methods it needs."""

    # If False, it must see a step's tokens before it can draft for the next.
    allows_run_ahead = True

    def attach(self, slot: int, request: Request) -> None:
        """Sees a request that it may be asked to draft for."""

    def choose_count(self, slots: Sequence[int], batch_size: int, most: int) -> int:
        """Returns how many draft tokens each of these slots should get, in a step with this many decodes."""
        return most

    def positions_written(self, count: int) -> int:
        """Returns how many positions need pages for a draft of this length, from the slot's last token on."""
        return 1 + count

    def draft(self, slot: int, request: Request, count: int) -> list[int]:
        """Returns up to `count` tokens. Those that only the device will know are given by `drafted_id`."""
        raise NotImplementedError

    def launch(self, drafts: Mapping[int, list[int]]) -> None:
        """Starts the work behind a step's drafts, which are by slot and have their pages by now."""

    def note_acceptance(self, slot: int, drafted: int, accepted: int) -> None:
        """Hears how many of a draft's tokens were right."""

    def note_time(self, batch_size: int, count: int, seconds: float) -> None:
        """Hears how long a step of decodes took, with drafts of this length."""

    def detach(self, slot: int) -> None:
        """Lets go of a slot."""
