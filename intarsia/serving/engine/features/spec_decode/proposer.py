"""Defines the host's side of a source of draft tokens."""

from collections.abc import Mapping

from intarsia.serving.engine.request.request import Request


class Proposer:
    """A proposer overrides `draft`, and whichever other methods it needs."""

    # If True, it must see a step's tokens before it can draft for the next.
    drafts_on_host = False

    def attach(self, slot: int, request: Request) -> None:
        """Sees a request that it may be asked to draft for."""

    def may_draft_next(self, slot: int, request: Request) -> bool:
        """Returns False if it will have no draft after the request's next token, whichever that is."""
        return True

    def positions_written(self, count: int) -> int:
        """Returns how many positions need pages for a draft of this length, from the slot's last token on."""
        return 1 + count

    def draft(self, slot: int, request: Request, count: int) -> list[int]:
        """Returns up to `count` tokens. Those that only the device will know are given by `drafted_id`."""
        raise NotImplementedError

    def launch(self, drafts: Mapping[int, list[int]]) -> None:
        """Starts the work behind a step's drafts, which are by slot and have their pages by now."""

    def detach(self, slot: int) -> None:
        """Lets go of a slot."""
