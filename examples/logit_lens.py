"""kengine run --probe examples/logit_lens.py --prompt "The capital of Peru is" --max-tokens 1 --format csv"""

from kengine_probe import Option, Probe, Table, Tensor, model


class LogitLens(Probe):
    """Shows which tokens the residual stream would predict after each layer"""

    layers = Option(list[int], "The layers to look after; all if left out", default=None)
    best = Option(int, "How many tokens to keep", default=3)
    at_stages = ["resid_out"]
    row_local = True

    def configure(self) -> None:
        if self.best < 1:
            raise ValueError("best must be 1 or more")
        self.at_layers = self.layers
        self.lens = Table(
            "lens", item=int, position=int, layer=int, rank=int, token=int, text=str, log_probability=float
        )

    def stage(self, stage: str, layer: int | None, values: Tensor) -> None:
        for row, tokens in zip(values.rows(), values.lens(0, values.row_count(), self.best), strict=True):
            for rank, token in enumerate(tokens):
                self.lens.add(
                    row.item, row.position, layer, rank, token.index, model.token_text(token.index), token.value
                )
