"""Collects the outputs of a call that blocks, so that none is lost if the call is interrupted or raises."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from intarsia import progress
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.types.display import Outputs
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput

Result = TypeVar("Result")


class Keeper:
    """Keeps what had finished in the latest call that stopped early, for a user who did not catch its error."""

    def __init__(self) -> None:
        self.outputs: Outputs[Any] = Outputs()

    @contextmanager
    def keeping(self) -> Iterator[dict[int, Any]]:
        """Yields a dict for one call's results, by index. If the block raises, they are kept here and on the error."""
        finished: dict[int, Any] = {}
        try:
            yield finished
        except BaseException as error:
            self._keep(in_order(finished), error)
            raise

    def _keep(self, outputs: Outputs[Any], error: BaseException) -> None:
        # A slip in the arguments of the next call must not cost the user an earlier call's outputs.
        if outputs or not isinstance(error, InputError):
            self.outputs = outputs
        # An error of the caller's iterator may use the name for something of its own.
        if isinstance(getattr(error, "outputs", outputs), Outputs):
            vars(error)["outputs"] = outputs
        if outputs:
            error.add_note(f"The outputs that had finished ({len(outputs)}) are in the LLM's partial_outputs.")


def in_order(finished: Mapping[int, Result]) -> Outputs[Result]:
    return Outputs(finished[index] for index in sorted(finished))


def progress_bar(use_tqdm: Any, description: str, total: int | None) -> Any:
    if callable(use_tqdm):
        return use_tqdm(total=total, desc=description, unit=" prompts", disable=False)
    return progress.progress_bar(total=total, desc=description, unit=" prompts", is_wanted=bool(use_tqdm))


def collect(
    stream: OutputStream, result_of: Callable[[RequestOutput], Result], finished: dict[int, Result], bar: Any
) -> None:
    """Runs the stream to its end, and puts each prompt's result into `finished`. `result_of` may raise InputError."""
    try:
        with bar, closing(stream.outputs()) as outputs:
            for output in outputs:
                finished[output.index] = result_of(output)
                bar.update()
    except BaseException:
        for output in stream.left_behind():
            if output.index not in finished:
                with suppress(InputError):
                    finished[output.index] = result_of(output)
        raise
