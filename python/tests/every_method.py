"""A probe that calls every function of the SDK, and notes each result. It runs both in process and in the sandbox."""

import statistics

from kengine_probe import Option, Probe, Recording, Table, Vector, model, open_stream, open_tensors


class EveryMethod(Probe):
    """Calls everything"""

    name = "every"
    factor = Option(float, "A number", default=0.5)
    size = Option(int, "For an item", default=1, per_pass=True)
    names = Option(list[str], "Texts", default=["a"], choices=["a", "b"])
    flag = Option(bool, "A flag", default=False)
    data = Option(bytes, "A file")
    earlier = Option(Recording, "A run")
    writes = {"scores", "routing", "contribution", "stage", "logits"}
    at_stages = ["resid_out"]
    at_layers = [1]

    def note(self, *values):
        self.notes.add(repr(values))

    def configure(self):
        self.notes, self.total = Table("notes", text=str), Vector.zeros(model.hidden_size())
        self.direction = Vector(index / 100 for index in range(model.hidden_size()))
        self.stream, self.tensors = open_stream("stream.bin"), open_tensors("saved")
        self.note(self.factor, self.names, self.flag, self.data, model.family(), model.stages(), model.token_text(70))
        self.note(self.earlier.item_count(), self.earlier.tokens(0), self.earlier.row(0, "embed", 1))
        kinds = Table("kinds", a=bool, b=int, c=float, d=str, e=list[float], f=list[int])
        kinds.add(True, -(2**40), statistics.fmean([1, 2]), "é", [0.1], [2])
        kinds.add(*[None] * 6)

    def end_pass(self, walk):
        self.note(walk.index, walk.item_id, walk.kind, walk.prompt_length, walk.tokens, walk.labels)
        self.note(walk.option(EveryMethod.size))

    def scores(self, layer, logits, candidates):
        candidates.exclude([0], [1])
        candidates.force([1], [2])
        self.note(candidates.chosen(1), logits.top(0, 2), logits.summarize(), logits.digest(), logits.rows())

    def routing(self, layer, routing):
        self.note(routing.logits(), routing.scores(), routing.without(0, 3), routing.weigh(1, [0, 2]), routing.rows())
        routing.stand_by(0, [4])
        routing.select(0, [0, None, 2])
        routing.write(1, [3, 4, None], [0.25, 0.5, 0])
        self.note(routing.row_count(), routing.top_k(), routing.experts(), routing.weights())

    def contribution(self, layer, expert, values):
        values.sum_into(self.total)
        values.scale([0], self.factor)

    def stage(self, stage, layer, values):
        values.add(self.direction, [1.0, -2.0], rows=[2, 0])
        values.add([0.125] * values.width())
        self.note(values.sum([1, 0]), values.mean(), values.dot(self.direction), values.lens(0, 1, 2))
        self.note(model.logits(values.read(0, 1))[:3], values.read_bytes(1, 1))
        values.dump(0, 1, self.stream)
        values.save(0, 2, self.tensors, "rows")

    def logits(self, logits):
        logits.write(0, logits.read(1, 1))

    def finish(self):
        self.note(self.total.read())
        self.stream.append_text("end")
        self.tensors.append("floats", 2, [1, 2])
        self.tensors.append_integers("integers", None, [-1])
