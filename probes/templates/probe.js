// The names are those of the WIT, in camel case. What is thrown stops the run.
// A typed array is passed as its bytes, so it must be of the very type that the WIT has there.
import { openTable } from "kengine:probe/output@0.1.0";

/** @type {number[][]} By layer and expert. */
const counts = [];

export const lifecycle = {
  describe: () => ({
    name: "probe-name",
    version: "0.1.0",
    about: "Counts the tokens that each expert gets",
    options: [],
    hooks: [{ hook: "routing", access: "read" }],
    rowLocal: false,
  }),

  configure(setup) {
    setup.subscribeRouting(undefined, "read");
  },

  finish() {
    const rows = counts.flatMap((experts, layer) => experts.flatMap((tokens, expert) => [{ layer, expert, tokens }]));
    const names = ["layer", "expert", "tokens"];
    const table = openTable("counts", names.map((name) => ({ name, kind: "uint32" })));
    const cells = (name) => ({ tag: "uint32", val: Uint32Array.from(rows, (row) => row[name]) });
    table.append(names.map((name) => ({ cells: cells(name), nulls: new Uint32Array() })));
  },
};

export const routingHook = {
  onRouting(layer, routing) {
    const experts = (counts[layer] ??= []);
    for (const expert of routing.experts()) {
      if (expert !== undefined) experts[expert] = (experts[expert] ?? 0) + 1;
    }
  },
};
