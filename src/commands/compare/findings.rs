//! A comparison as people read it.

use kengine_base::{counted, printable};
use kengine_store::plan::Rule;
use kengine_study::compare::{Divergence, FlipRow, LayerRow, SideSummary, Summary, Tally, Verdict};

use crate::terminal::columns;
use crate::terminal::numbers::{figure, percent, whole};

const SHOWN_PROMPTS: usize = 20;
const SHOWN_FLIPS: usize = 10;
const ID_CHARACTERS: usize = 32;

pub fn all(summary: &Summary, rule: &Rule) -> String {
    let sections = [
        sides(summary),
        prompts(summary, rule),
        flips(summary),
        origin(summary),
        layers(&summary.layers),
        list("Not compared", &summary.not_compared),
        verdict(summary, rule),
    ];
    paragraphs(&sections)
}

pub fn paragraphs(sections: &[String]) -> String {
    sections.iter().filter(|section| !section.is_empty()).cloned().collect::<Vec<_>>().join("\n\n")
}

pub fn list(title: &str, lines: &[String]) -> String {
    let lines: String = lines.iter().map(|line| format!("\n  {}", printable(line))).collect();
    if lines.is_empty() { lines } else { format!("{title}{lines}") }
}

pub fn count(count: Option<usize>) -> String {
    whole(count.map(|count| count as f64))
}

pub fn stage(layer: Option<usize>, stage: &str) -> String {
    layer.map_or(stage.into(), |layer| format!("layer {layer} {stage}"))
}

pub fn place(item: usize, position: u32, decode_position: Option<i64>) -> String {
    let decode = match decode_position {
        None => "decode position unknown: give --prompt-length".into(),
        Some(at @ 0..) => format!("decode position {at}"),
        Some(at) => format!("decode position {at}, in the prompt"),
    };
    format!("item {item}, position {position} ({decode})")
}

pub fn sides(Summary { reference, candidate, .. }: &Summary) -> String {
    let describe = |title: &str, side: &SideSummary| {
        let facts = [
            Some(side.format.to_owned()),
            side.engine.clone(),
            side.precision.clone(),
            Some(counted(side.items, "item")),
        ];
        let line = printable(&format!(
            "{title}  {} ({})",
            side.name,
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        ));
        if side.mapping.is_empty() { line } else { list(&line, &side.mapping) }
    };
    format!("{}\n{}", describe("Reference", reference), describe("Candidate", candidate))
}

pub fn tally_cells(tally: &Tally) -> [String; 5] {
    [count(tally.flips), count(tally.near_ties), count(tally.hard), figure(tally.worst_gap), figure(tally.kl)]
}

fn prompts(summary: &Summary, rule: &Rule) -> String {
    if summary.tally.flips.or(summary.tally.free_divergences).is_none() {
        return String::new();
    }
    let row = |name: String, tally: &Tally, band: String| {
        [&[name, tally.compared.to_string(), count(tally.free_divergences)][..], &tally_cells(tally), &[band]].concat()
    };
    let titles = ["prompt", "compared", "free divergences", "flips", "near-ties", "hard", "worst gap", "KL", "in band"];
    let mut rows = vec![titles.map(str::to_owned).to_vec()];
    for prompt in summary.prompts.iter().take(SHOWN_PROMPTS) {
        let id = prompt
            .id
            .as_ref()
            .and_then(|id| id.as_str())
            .map_or(String::new(), |id| id.chars().take(ID_CHARACTERS).collect());
        let band = prompt.in_band.map_or("-", |is_in| if is_in { "yes" } else { "no" });
        rows.push(row(format!("{} {id}", prompt.item), &prompt.tally, band.into()));
    }
    let band = summary.band_gate.map_or("-".into(), |gate| format!("{}/{}", gate.in_band, gate.prompts));
    rows.push(row("all".into(), &summary.tally, band));
    let more = if summary.prompts.len() > SHOWN_PROMPTS { "\nThe table `prompts` has the other prompts." } else { "" };
    let last = summary.prompts.iter().filter_map(|prompt| prompt.final_logits_gap).reduce(f64::max);
    let last = last.map_or(String::new(), |gap| {
        format!(
            "\nThe goldens' last logits are within {} of the candidate's{}.",
            figure(gap),
            if gap > rule.band { ", which is BEYOND the band" } else { "" }
        )
    });
    format!("{}{more}{last}", columns(&rows, "<>>>>>>>>"))
}

fn flips(summary: &Summary) -> String {
    let row = |FlipRow { flip, routers }: &FlipRow| {
        [
            flip.item.to_string(),
            flip.position.to_string(),
            flip.decode_position.to_string(),
            flip.expected.to_string(),
            flip.chosen.map_or("NaN".into(), |token| token.to_string()),
            figure(flip.gap),
            if flip.hard { "HARD" } else { "near-tie" }.into(),
            figure(flip.head_margin),
            count(routers.layers_rerouted),
            figure(routers.least_cut_margin),
        ]
    };
    let titles = [
        "item",
        "position",
        "decode",
        "expected",
        "chosen",
        "gap",
        "flip",
        "head margin",
        "layers rerouted",
        "least cut margin",
    ];
    let rows: Vec<_> =
        [titles.map(str::to_owned)].into_iter().chain(summary.first_flips.iter().take(SHOWN_FLIPS).map(row)).collect();
    match summary.tally.flips.unwrap_or(0) {
        0 => String::new(),
        1..=SHOWN_FLIPS => columns(&rows, ">>>>>><>>>"),
        all => format!("{}\nThe table `flips` has all {all}.", columns(&rows, ">>>>>><>>>")),
    }
}

pub fn origin(summary: &Summary) -> String {
    let describe = |at: &Divergence| {
        let size = match (at.ulps, at.ulps_at_least) {
            _ if at.non_finite => ", NaN or infinity on one side".into(),
            (Some(ulps), _) => format!(", by {} {} ULPs", figure(ulps), summary.ulps_of),
            (_, Some(ulps)) => format!(", by at least {} {} ULPs", figure(ulps), summary.ulps_of),
            _ => String::new(),
        };
        format!("{}, {}{size}", stage(at.layer, at.stage), place(at.item, at.position, at.decode_position))
    };
    let mut lines = Vec::new();
    match &summary.first_divergence {
        None if summary.rows_compared > 0 => {
            lines.push(format!("All {} of stages have the same bits.", counted(summary.rows_compared, "row")))
        }
        None => {}
        Some(first) => {
            let unknown = if first.ulps.is_none() { "none that digests can show" } else { "none" };
            let beyond = summary.first_beyond_rounding.as_ref().map_or(unknown.into(), describe);
            lines.push(format!("First other bits: {}", describe(first)));
            lines.push(format!("First beyond {} ULPs: {beyond}", summary.rounding_ulps));
        }
    }
    if let Some(first) = &summary.first_route_difference {
        let margin = first.reference_cut_margin.or(first.candidate_cut_margin);
        let margin = margin.map_or(String::new(), |margin| format!(", at a margin of {}", figure(margin)));
        lines.push(format!(
            "First other experts: layer {}, {}{margin}",
            first.layer,
            place(first.item, first.position, first.decode_position)
        ));
    }
    if let Some((overlap, top_k)) = summary.overlap.zip(summary.top_k) {
        lines.push(format!(
            "The routers share {overlap:.3} of {top_k} experts, and agree fully on {}.",
            percent(summary.full_agreement)
        ));
    }
    lines.join("\n")
}

fn layers(layers: &[LayerRow]) -> String {
    if layers.iter().all(|row| row.differing.unwrap_or(0.0) == 0.0 && row.full_agreement.unwrap_or(1.0) == 1.0) {
        return String::new();
    }
    let has_errors = layers.iter().any(|row| row.error.is_some());
    let row = |row: &LayerRow| {
        [
            row.layer.to_string(),
            row.stage.unwrap_or("-").into(),
            percent(row.differing),
            figure(row.ulps),
            figure(if has_errors { row.error } else { row.sum_drift }),
            figure(row.overlap),
            percent(row.full_agreement),
        ]
    };
    let error = if has_errors { "mean error" } else { "drift of the sum" };
    let titles = ["layer", "last stage", "rows differing", "worst ULPs", error, "overlap", "full agreement"];
    columns(&[titles.map(str::to_owned)].into_iter().chain(layers.iter().map(row)).collect::<Vec<_>>(), "><>>>>>")
}

pub fn verdict(Summary { verdict, tally, not_compared, .. }: &Summary, rule: &Rule) -> String {
    let (hard, positions) = (counted(tally.hard.unwrap_or(0), "hard flip"), counted(tally.compared, "decode position"));
    let finding = format!("{hard} in {positions} (a gap over {} nats, or outside the top {})", rule.band, rule.top);
    match verdict {
        Verdict::Pass if not_compared.is_empty() => format!("PASS: {finding}"),
        Verdict::Pass => format!("PASS: {finding}, though not everything was compared"),
        Verdict::Fail => format!("FAIL: {finding}"),
        Verdict::Inconclusive => {
            "INCONCLUSIVE: the gate needs the reference's tokens and the candidate's logits".into()
        }
    }
}
