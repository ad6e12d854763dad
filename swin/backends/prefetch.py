"""Copies the next batch to a GPU or NPU on a side stream while the present one is in use."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator

from swin.data.batch import Batch, Loaded


def one_ahead(
    items: Iterable[Loaded], move: Callable[[Batch], Batch], streams: Any
) -> Iterator[Loaded]:
    """`streams` is `torch.cuda` or `torch.npu`."""
    side, source = streams.Stream(), iter(items)

    def start_next() -> Loaded | None:
        item = next(source, None)
        with streams.stream(side):
            return item and item._replace(batch=move(item.batch))

    ahead = start_next()
    while ahead is not None:
        ready, main = ahead, streams.current_stream()
        main.wait_stream(side)
        for tensor in ready.batch:
            if not tensor.is_cpu:
                tensor.record_stream(main)  # or the side stream could reuse its memory too soon
        ahead = start_next()
        yield ready
