from collections import Counter

from kengine_probe import Probe, Routing, Table


class RouteCounter(Probe):
    """Counts the tokens that each expert gets"""

    name = "probe-name"

    def configure(self) -> None:
        self.counts: Counter[tuple[int, int]] = Counter()

    def routing(self, layer: int, routing: Routing) -> None:
        self.counts.update((layer, expert) for expert in routing.experts() if expert is not None)

    def finish(self) -> None:
        table = Table("counts", layer=int, expert=int, tokens=int)
        for (layer, expert), tokens in sorted(self.counts.items()):
            table.add(layer, expert, tokens)
