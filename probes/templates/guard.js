// kengine appends this to a probe's source: the bindings would lose the message of anything thrown but a string.
for (const exported of [EXPORTS]) {
  for (const [name, original] of Object.entries(exported ?? {})) {
    if (typeof original !== "function" || name === "describe") continue;
    exported[name] = (...given) => {
      try {
        return original.apply(exported, given);
      } catch (error) {
        const line = /probe\.js:(\d+)/.exec(error?.stack ?? "")?.[1];
        throw `${error?.payload ?? error}${line ? ` (probe.js, line ${line})` : ""}`;
      }
    };
  }
}
