//! What a job found, in plain words. The first sentence heads the page.

use std::fmt;

use anyhow::Result;
use kengine_base::{counted, figure, percent, shortened};
use kengine_store::plan::{Job, Shard};
use kengine_store::{Figure, ProbeRecord, RunRecord};

use crate::provenance::options;
use crate::routes::Routes;
use crate::summaries::{
    Comparison, Explanation, Generation, Patch, Patching, Pruning, Recording, Score, Stage, number,
};
use crate::sweep::{self, Map};

/// A sentence names this many of the experts that tie.
const NAMED_EXPERTS: usize = 8;

/// A sentence has this many characters of a probe's options. The foot of the page has them all.
const OPTION_CHARACTERS: usize = 80;

pub(crate) fn sentences(record: &RunRecord, routes: &[Routes], map: Option<&Map>) -> Result<Vec<String>> {
    let mut sentences = match record.job {
        Job::Run => generation(&record.summary_as()?),
        Job::Score => score(&record.summary_as()?, record),
        Job::Sweep => sweep::sentences(&record.summary_as()?, map),
        Job::Compare => comparison(&record.summary_as()?),
        Job::Explain => explanation(&record.summary_as()?),
        Job::Prune => pruning(&record.summary_as()?),
        Job::Patch => patching(&record.summary_as()?),
        // Another engine may put anything in its summary.
        Job::Record => recording(&record.summary_as().unwrap_or_default()),
    };
    if let Some(load) = routes.first().and_then(load) {
        sentences.insert(if record.job == Job::Run { 0 } else { sentences.len() }, load);
    }
    if let Some(Shard { index, count }) = record.shard.as_ref().map(|record| record.shard) {
        sentences.insert(0, format!("This is only shard {index}/{count}: merge the shards for the whole result."));
    }
    Ok(sentences)
}

fn load(Routes { layers, load, tokens, experts, .. }: &Routes) -> Option<String> {
    let chosen = |times: u64| -> Vec<String> {
        let cells = layers.iter().zip(load).flat_map(|(layer, counts)| (0..).zip(counts).map(move |at| (layer, at)));
        cells
            .filter(|(_, (_, count))| **count == times)
            .map(|(layer, (expert, _))| format!("{layer}:{expert}"))
            .collect()
    };
    let most = *load.iter().flatten().max()?;
    let times = counted(most as usize, "time");
    let busiest = match &chosen(most)[..] {
        [only] => format!("expert {only} was the busiest, chosen {times}"),
        tied if tied.len() > NAMED_EXPERTS => format!("{} experts tie as the busiest, each chosen {times}", tied.len()),
        tied => format!("{} experts tie as the busiest ({}), each chosen {times}", tied.len(), tied.join(", ")),
    };
    let rest = match chosen(0).len() {
        0 => "every expert was used".into(),
        unused => format!("{unused} of {} went unused", layers.len() * experts),
    };
    Some(format!("Over {}, {busiest}, and {rest}.", counted(*tokens, "token")))
}

fn generation(&Generation { items, prompt_tokens, generated_tokens }: &Generation) -> Vec<String> {
    let (items, made) = (counted(items, "item"), counted(generated_tokens, "token"));
    vec![format!("The model read {} in {items}, and generated {made}.", counted(prompt_tokens, "token"))]
}

fn recording(summary: &Recording) -> Vec<String> {
    let lead = match (summary.items.map(|items| counted(items, "item")), summary.decode_positions) {
        (Some(items), Some(positions)) => {
            format!("A recording of {} in {items}.", counted(positions, "decode position"))
        }
        (Some(items), None) => format!("A recording of {items}."),
        (None, _) => "A recording.".into(),
    };
    let free = |count| format!("The free run differs from the followed tokens at {count} of them.");
    [lead].into_iter().chain(summary.free_divergences.map(free)).collect()
}

/// Names the probes that write, or those that only read, each with its options.
fn named_probes(record: &RunRecord, writes: bool) -> Option<String> {
    let named = |probe: &ProbeRecord| match &options(probe).join(", ")[..] {
        "" => probe.name.clone(),
        options => format!("{} ({})", probe.name, shortened(options, OPTION_CHARACTERS)),
    };
    let names: Vec<String> = record.probes.iter().filter(|probe| probe.writes == writes).map(named).collect();
    (!names.is_empty()).then(|| names.join(" and "))
}

fn score(summary: &Score, record: &RunRecord) -> Vec<String> {
    if summary.items == 0 {
        return vec!["It has no items.".into()];
    }
    let corpus = format!("{} in {}", counted(summary.tokens, "token"), counted(summary.items, "item"));
    let (now, before) = (number(summary.perplexity), number(summary.untouched_perplexity));
    let (writers, readers) = (named_probes(record, true), named_probes(record, false));
    let opening = writers.as_ref().or(readers.as_ref()).map_or("The".into(), |probes| format!("With {probes}, the"));
    let mut sentences = match (summary.effect.kl, record.against.as_ref().and_then(|model| model.name.as_ref())) {
        (None, _) => vec![format!("{opening} perplexity is {now}, over {corpus}.")],
        (Some(Figure(kl)), against) => {
            let kl = figure(kl);
            let effect = match against {
                Some(other) => {
                    format!("model differs from {other} by a KL of {kl}, and its perplexity is {now} against {before}")
                }
                None => format!("predictions move by a KL of {kl}, and the perplexity from {before} to {now}"),
            };
            vec![format!("{opening} {effect}."), summary.effect.describe(false), format!("That is over {corpus}.")]
        }
    };
    if let Some(questions) = summary.questions {
        let untouched =
            summary.untouched_choice_accuracy.map(|share| format!(", against {} untouched", percent(share)));
        let (right, questions) = (percent(summary.choice_accuracy), counted(questions, "question"));
        sentences.push(format!("The model gets {right} of {questions} right{}.", untouched.unwrap_or_default()));
    }
    sentences.extend(writers.and(readers).map(|readers| format!("The run also had {readers}, which changed nothing.")));
    sentences
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.stage)?;
        self.layer.map_or(Ok(()), |layer| write!(f, " of layer {layer}"))
    }
}

fn verdict(summary: &Comparison) -> Vec<String> {
    let (hard, positions) =
        (counted(summary.hard.unwrap_or(0), "hard flip"), counted(summary.compared, "decode position"));
    let mut sentences = vec![match summary.verdict.as_str() {
        "pass" => format!("The candidate passes, with {hard} in {positions}."),
        "fail" => format!("The candidate fails, with {hard} in {positions}."),
        _ => "Inconclusive: a verdict needs the reference's tokens and the candidate's logits.".into(),
    }];
    if let Some((flips, near_ties)) = summary.flips.zip(summary.near_ties) {
        let kl = summary.kl.map_or(String::new(), |kl| format!(" The mean KL is {}.", figure(kl.0)));
        let (flips, ties) = (counted(flips, "position"), counted(near_ties, "near-tie"));
        sentences.push(format!("On the same tokens it chooses otherwise at {flips} ({ties}).{kl}"));
    }
    if !summary.not_compared.is_empty() {
        sentences.push("Not everything could be compared.".into());
    }
    sentences
}

fn comparison(summary: &Comparison) -> Vec<String> {
    let mut sentences = verdict(summary);
    match (&summary.first_divergence, &summary.first_beyond_rounding) {
        (None, _) if summary.rows_compared == 0 => {}
        (None, _) => sentences.push("Every value that was compared has the same bits.".into()),
        (Some(first), None) => {
            sentences
                .push(format!("The first bits differ at {first}, and no difference is shown to be beyond rounding."));
        }
        (Some(first), Some(beyond)) => sentences.push(format!(
            "The first bits differ at {first}, and the first by more than one operation's rounding at {beyond}."
        )),
    }
    sentences
}

fn explanation(summary: &Explanation) -> Vec<String> {
    let checked = counted(summary.stages_checked, "stage");
    let suspects = match &summary.suspects[..] {
        [] if summary.stages_checked == 0 => "No operation could be checked by itself.".into(),
        [] => format!("No operation is at fault: rounding explains the error of each of the {checked} checked."),
        [only] => format!("One operation is a suspect: the one that gives {only}."),
        all @ [first, ..] => format!("{} of the {checked} checked are suspects, and the first is {first}.", all.len()),
    };
    let whole = if summary.reason.ends_with('%') { " of the divergence" } else { "" };
    let lead = format!("The verdict is {}: {}{whole}.", summary.verdict, summary.reason);
    let pattern = summary.pattern.as_ref().map(|pattern| format!("The pattern: {pattern}."));
    let share = summary.routing.as_ref().and_then(|routing| routing.share);
    let routing = share.map(|Figure(share)| format!("Routing's share of the KL is {}.", percent(share)));
    [lead, suspects].into_iter().chain(pattern).chain(routing).chain(verdict(&summary.comparison)).collect()
}

fn patching(summary: &Patching) -> Vec<String> {
    let lead = match summary.strongest.first() {
        None if summary.unchanged == summary.patches => "No patch changed any value.".into(),
        None => "The donor has the prompt's own metric, so there is nothing to recover.".into(),
        Some(Patch { item, site, expert, position, recovered }) => {
            let what = expert
                .zip(site.layer)
                .map_or(site.to_string(), |(expert, layer)| format!("expert {expert} of layer {layer}"));
            let place = position.map_or(String::new(), |position| format!(" at position {position}"));
            let item = if summary.items > 1 { format!(" of item {item}") } else { String::new() };
            format!(
                "The strongest patch, {what}{place}{item}, recovers {} of the gap to the donor's metric.",
                percent(*recovered)
            )
        }
    };
    let (prompt, donor) = (figure(summary.prompt_metric.0), figure(summary.donor_metric.0));
    let mean = if summary.items > 1 { format!(", as means over {} items", summary.items) } else { String::new() };
    vec![
        lead,
        format!(
            "The target's logit less the contrast's is {prompt} after the prompt and {donor} after the donor{mean}."
        ),
        format!("{} of the {} patches changed no value.", summary.unchanged, summary.patches),
    ]
}

fn pruning(Pruning { experts, experts_before, held_out, effect }: &Pruning) -> Vec<String> {
    vec![
        format!(
            "Keeping {experts} of {experts_before} experts a layer moves the predictions by a KL of {}.",
            number(effect.kl)
        ),
        effect.describe(false),
        if *held_out {
            "That is on held-out text. Check the new checkpoint's generated answers too before you rely on it.".into()
        } else {
            "That is on the corpus that was swept. Score the new checkpoint on other text before you rely on it.".into()
        },
    ]
}
