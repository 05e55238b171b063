//! What a job found, in plain words. The first sentence heads the page.

use serde_json::Value as Json;

use super::routes::Routes;
use crate::input::label_text;
use crate::{counted, figure, percent};

fn number(value: &Json) -> String {
    figure(value.as_f64())
}

fn count(value: &Json, noun: &str) -> String {
    counted(value.as_u64().unwrap_or(0) as usize, noun)
}

pub(super) fn sentences(record: &Json, routes: &[Routes]) -> Vec<String> {
    let summary = &record["summary"];
    let mut sentences = match record["job"].as_str().unwrap_or_default() {
        "score" if summary["items"] == 0 => vec!["It has no items.".into()],
        "score" => score(summary),
        "sweep" => sweep(summary, &record["sweep"]),
        "compare" => comparison(summary),
        "explain" => explanation(summary),
        "prune" => pruning(summary),
        "record" => recording(summary),
        _ => generation(summary),
    };
    if let Some(load) = routes.first().and_then(load) {
        sentences.insert(if record["job"] == "run" { 0 } else { sentences.len() }, load);
    }
    if let Some([index, of]) =
        record["shard"]["index"].as_u64().zip(record["shard"]["count"].as_u64()).map(<[_; 2]>::from)
    {
        sentences.insert(0, format!("This is only shard {index}/{of}: merge the shards for the whole result."));
    }
    sentences
}

fn load(Routes { layers, load, tokens, experts, .. }: &Routes) -> Option<String> {
    let cells = layers
        .iter()
        .zip(load)
        .flat_map(|(layer, counts)| counts.iter().enumerate().map(move |(expert, &count)| (count, layer, expert)));
    let unused = cells.clone().filter(|cell| cell.0 == 0).count();
    let (most, layer, expert) = cells.min_by_key(|cell| std::cmp::Reverse(cell.0))?;
    let rest = if unused == 0 {
        "every expert was used".into()
    } else {
        format!("{unused} of {} went unused", layers.len() * experts)
    };
    let (tokens, most) = (counted(*tokens, "token"), counted(most as usize, "time"));
    Some(format!("Over {tokens}, expert {expert} of layer {layer} was the busiest, chosen {most}, and {rest}."))
}

fn generation(summary: &Json) -> Vec<String> {
    let (items, made) = (count(&summary["items"], "item"), count(&summary["generated_tokens"], "token"));
    vec![format!("The model read {} in {items}, and generated {made}.", count(&summary["prompt_tokens"], "token"))]
}

fn recording(summary: &Json) -> Vec<String> {
    let (positions, items) = (count(&summary["decode_positions"], "decode position"), count(&summary["items"], "item"));
    let lead = if summary["decode_positions"].is_u64() {
        format!("A recording of {positions} in {items}.")
    } else {
        summary["items"].as_u64().map_or("A recording.".into(), |_| format!("A recording of {items}."))
    };
    let free = summary["free_divergences"]
        .as_u64()
        .map(|count| format!("The free run differs from the followed tokens at {count} of them."));
    [lead].into_iter().chain(free).collect()
}

/// Of an ablation or a probe, on the NLL and the tokens.
fn effect(of: &Json) -> String {
    let interval = match [&of["delta_nll_low"], &of["delta_nll_high"]].map(Json::as_f64) {
        [Some(low), Some(high)] if low <= 0.0 && high >= 0.0 => {
            format!("95% interval {} to {}, which includes 0", figure(low), figure(high))
        }
        [Some(low), Some(high)] => format!("95% interval {} to {}", figure(low), figure(high)),
        _ => "too few items for an interval".into(),
    };
    let about = if of["flips"].as_f64().is_some_and(|flips| flips.fract() != 0.0) { "about " } else { "" };
    let flips = counted(of["flips"].as_f64().unwrap_or(0.0).round() as usize, "position");
    format!(
        "The NLL changes by {} nats a token ({interval}), and the likeliest token changes at {about}{flips}.",
        number(&of["delta_nll"])
    )
}

fn score(summary: &Json) -> Vec<String> {
    let corpus = format!("{} in {}", count(&summary["tokens"], "token"), count(&summary["items"], "item"));
    let (now, before) = (number(&summary["perplexity"]), number(&summary["untouched_perplexity"]));
    let mut sentences = match summary["kl"].as_f64() {
        None => vec![format!("The perplexity is {now}, over {corpus}.")],
        Some(kl) => vec![
            format!(
                "The probes move the predictions by a KL of {}, and the perplexity from {before} to {now}.",
                figure(kl)
            ),
            format!("{} That is over {corpus}.", effect(summary)),
        ],
    };
    if summary["questions"].is_u64() {
        let untouched = summary["untouched_choice_accuracy"]
            .as_f64()
            .map(|share| format!(", against {} untouched", percent(share)));
        let (right, questions) =
            (percent(summary["choice_accuracy"].as_f64()), count(&summary["questions"], "question"));
        sentences.push(format!("The model gets {right} of {questions} right{}.", untouched.unwrap_or_default()));
    }
    sentences
}

fn sweep(summary: &Json, design: &Json) -> Vec<String> {
    let rows =
        |key: &str| summary[key].as_array().into_iter().flatten().filter_map(|row| Some((row["kl"].as_f64()?, row)));
    // A confirmed cell counts with the larger of its figures, as in pruning.
    let best = rows("strongest").chain(rows("confirmed")).min_by(|a, b| b.0.total_cmp(&a.0));
    let (top, set) = (best.map_or(&summary["strongest"][0], |(_, row)| row), &summary["together"]);
    let (name, cells) =
        (format!("Expert {} of layer {}", top["expert"], top["layer"]), count(&summary["cells"], "expert"));
    let fate = if summary["mode"] == "swap" { "replaced" } else { "taken out" };
    let mut sentences = match best {
        _ if set["kl"].is_number() => together(set),
        Some((kl, _)) if summary["cells"] == 1 => {
            vec![format!("{name} moves the predictions by a KL of {} when it is {fate}.", figure(kl)), effect(top)]
        }
        Some((kl, _)) => vec![
            format!(
                "{name} matters most of the {cells} swept: when it is {fate}, the predictions move by a KL of {}.",
                figure(kl)
            ),
            effect(top),
        ],
        None if top["reap"].is_number() => vec![
            format!("{name} has the largest REAP of {cells}, {}.", number(&top["reap"])),
            "Nothing was ablated: these are proxies, not effects.".into(),
        ],
        None if summary["cells"] == 0 && set.is_null() => vec!["The tables have what this part measured.".into()],
        None => vec!["No effect was measured: no token of this corpus reached what was swept.".into()],
    };
    if summary["scope"] == "token" && best.is_some() {
        let at = |key: &str| rows(key).find(|(_, row)| row["layer"] == top["layer"] && row["expert"] == top["expert"]);
        if let Some((again, _)) = at("confirmed") {
            let first = at("strongest").map_or(String::new(), |(kl, _)| format!("{} at token scope, and ", figure(kl)));
            sentences
                .insert(1, format!("It was measured twice: its KL is {first}{} at sequence scope.", figure(again)));
        }
    }
    let corpus = format!("{} in {}", count(&summary["tokens"], "scored token"), count(&summary["items"], "item"));
    let how =
        summary["mode"].as_str().map(|mode| format!(", in mode {mode} at {} scope", label_text(&summary["scope"])));
    sentences.push(format!("The sweep is over {corpus}{}.", how.unwrap_or_default()));
    if summary["scope"] == "token" {
        let sampled = design["samples"].as_u64().map(|most| {
            format!(" Its figures are estimates, each from at most {}.", counted(most as usize, "sampled token"))
        });
        sentences.push(format!(
            "Token scope understates an expert that acts through later tokens.{}",
            sampled.unwrap_or_default()
        ));
    }
    if let Some(unobserved @ 1..) = summary["unobserved"].as_u64() {
        sentences.push(format!(
            "The corpus says nothing about {}. Unobserved is not harmless.",
            counted(unobserved as usize, "expert")
        ));
    }
    sentences
}

fn together(set: &Json) -> Vec<String> {
    let lead = format!(
        "Taking out {} together moves the predictions by a KL of {}.",
        label_text(&set["cells"]),
        number(&set["kl"])
    );
    let (others, p_value) = (count(&set["random_sets"], "random set"), number(&set["p_value"]));
    let rank = format!("The KL is as large in {} of {others} (p = {p_value}).", set["random_as_strong"]);
    [lead, effect(set)].into_iter().chain(set["p_value"].is_number().then_some(rank)).collect()
}

fn stage(of: &Json) -> String {
    let stage = label_text(&of["stage"]);
    of["layer"].as_u64().map_or(stage.clone(), |layer| format!("{stage} of layer {layer}"))
}

fn verdict(summary: &Json) -> Vec<String> {
    let tally =
        format!("{} in {}", count(&summary["hard"], "hard flip"), count(&summary["compared"], "decode position"));
    let mut sentences = vec![match summary["verdict"].as_str() {
        Some("pass") => format!("The candidate passes, with {tally}."),
        Some("fail") => format!("The candidate fails, with {tally}."),
        _ => "Inconclusive: a verdict needs the reference's tokens and the candidate's logits.".into(),
    }];
    if summary["flips"].is_u64() {
        let kl = summary["kl"].as_f64().map_or(String::new(), |kl| format!(" The mean KL is {}.", figure(kl)));
        let (flips, ties) = (count(&summary["flips"], "position"), count(&summary["near_ties"], "near-tie"));
        sentences.push(format!("On the same tokens it chooses otherwise at {flips} ({ties}).{kl}"));
    }
    sentences.extend(summary["not_compared"][0].as_str().map(|_| "Not everything could be compared.".into()));
    sentences
}

fn comparison(summary: &Json) -> Vec<String> {
    let mut sentences = verdict(summary);
    match (&summary["first_divergence"], &summary["first_beyond_rounding"]) {
        (Json::Null, _) if summary["rows_compared"] == 0 => {}
        (Json::Null, _) => sentences.push("Every value that was compared has the same bits.".into()),
        (first, Json::Null) => sentences.push(format!(
            "The first bits differ at {}, and no difference is shown to be beyond rounding.",
            stage(first)
        )),
        (first, beyond) => sentences.push(format!(
            "The first bits differ at {}, and the first by more than one operation's rounding at {}.",
            stage(first),
            stage(beyond)
        )),
    }
    sentences
}

fn explanation(summary: &Json) -> Vec<String> {
    let (suspects, checked) =
        (summary["suspects"].as_array().map_or(0, Vec::len), count(&summary["stages_checked"], "stage"));
    let lead = match suspects {
        0 if summary["stages_checked"] == 0 => "No operation could be checked by itself.".into(),
        0 => format!("No operation is at fault: rounding explains the error of each of the {checked} checked."),
        1 => format!("One operation is a suspect: the one that gives {}.", stage(&summary["suspects"][0])),
        _ => format!(
            "{suspects} of the {checked} checked are suspects, and the first is {}.",
            stage(&summary["suspects"][0])
        ),
    };
    let reason = label_text(&summary["reason"]);
    let whole = if reason.ends_with('%') { " of the divergence" } else { "" };
    let cause = format!("The cause is {}: {reason}{whole}.", label_text(&summary["verdict"]));
    let routing =
        summary["routing"]["share"].as_f64().map(|share| format!("Routing's share of the KL is {}.", percent(share)));
    [lead, cause].into_iter().chain(routing).chain(verdict(&summary["comparison"])).collect()
}

fn pruning(summary: &Json) -> Vec<String> {
    let (kept, before) = (&summary["experts"], &summary["experts_before"]);
    vec![
        format!(
            "Keeping {kept} of {before} experts a layer moves the predictions by a KL of {}.",
            number(&summary["kl"])
        ),
        effect(summary),
        "That is on the corpus that was swept. Score the new checkpoint on other text before you rely on it.".into(),
    ]
}
