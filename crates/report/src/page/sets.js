// A set of experts that is taken out at once, among random sets.

/** @param {Report} report */
function setsSection(report) {
  const { together } = report.summary;
  const [sets, matchedSets] = [report.table("sets"), report.table("matched_sets")];
  const { parts, notice } = corpusParts(sets, report.table("sets_by_label"));
  const matchedParts = matchedSets?.total > 0 ? corpusParts(matchedSets, report.table("matched_sets_by_label")).parts : [];
  const [tiles, holder] = [el("div"), el("div.sets")];
  const showPart = (index) => {
    const matched = (matchedParts[index]?.rows() ?? []).map((row) => ({ ...row, kind: "matched" }));
    const drawn = parts[index].rows().map((row) => ({ ...row, kind: row.is_random ? "random" : "given" }));
    const rows = sortedRows([...drawn, ...matched], (row) => row.kl, -1);
    const columns = measuredColumns(rows, [
      column("Set", "kind", (kind) => (kind === "given" ? badge(kind, "plain") : kind)),
      column("Experts", "cells", (cells) => formatName(cells).replaceAll(",", ", ")),
      column("KL", "kl", formatNumber, KL_HINT),
      barColumn(rows, "kl"),
      ...intervalColumns(rows),
      column("Flips", "flips", formatCount),
      column("Frequency", "frequency", formatShare, "The mean share of all tokens that chose each of its experts"),
    ]);
    const standing = together.labels?.[index - 1];
    fill(
      tiles,
      standingTiles(standing ?? together),
      index > 0 && note(standing ? `For ${parts[index].name}.` : "These figures are over all items."),
    );
    fill(holder, tableView(rows, columns, 25));
  };
  showPart(0);
  return section(
    "sets",
    "The set among random ones",
    tiles,
    note(
      "Each random set has as many experts from the same layers.",
      matchedParts.length > 0 && " In a matched set, they are also chosen about as often as the given ones.",
    ),
    el("div.controls", {}, labelFilter(parts, showPart)),
    notice,
    sets.cutNotice(),
    holder,
  );
}

/** @param {Row} standing The set's figures on some items, with its rank there */
function standingTiles(standing) {
  const rank = (title, pValue, asStrong, sets, kind) => [
    title,
    formatNumber(pValue, 3),
    !isMissing(pValue) && `${formatCount(asStrong)} of ${counted(sets, `${kind} set`)} as strong`,
  ];
  const { matched_p_value: matchedP, matched_as_strong: matchedAsStrong, matched_sets: matchedSets } = standing;
  return factList("tiles", [
    ["KL", formatNumber(standing.kl), "nats a token"],
    ["ΔNLL", formatChange(standing.delta_nll), intervalDetail(standing)],
    ["Median KL of random sets", formatNumber(standing.random_median_kl)],
    rank("p-value", standing.p_value, standing.random_as_strong, standing.random_sets, "random"),
    matchedSets > 0 && rank("p-value, matched", matchedP, matchedAsStrong, matchedSets, "matched"),
  ]);
}
