from kengine_probe import Probe, Routing, Table, model


class RouteCounter(Probe):
    """Counts the tokens that each expert gets"""

    name = "probe-name"

    def configure(self) -> None:
        self.counts = [[0] * model.experts() for _ in range(model.layers())]

    def routing(self, layer: int, routing: Routing) -> None:
        for expert in routing.experts():
            if expert is not None:
                self.counts[layer][expert] += 1

    def finish(self) -> None:
        table = Table("counts", layer=int, expert=int, tokens=int)
        for layer, counts in enumerate(self.counts):
            for expert, tokens in enumerate(counts):
                if tokens > 0:
                    table.add(layer, expert, tokens)
