use std::collections::BTreeSet;

use anyhow::Result;
use kengine_base::printable;
use kengine_store::plan::{ExplainPlan, Repair};
use kengine_study::explain::{self, OwnError, RepairRow, RoutingShare, Summary, Verdict};

use super::Context;
use super::compare::findings::{self, count, list, stage, tally_cells};
use crate::arguments::{FolderArguments, ModelArguments};
use crate::terminal::columns;
use crate::terminal::numbers::{NOT_MEASURED, figure, percent};

const SHOWN_SUSPECTS: usize = 12;

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.help("The model to recompute with [default: the reference's, or else the candidate's]")))]
pub struct Arguments {
    /// Add a row to the repair table: a patched build's NAME=RECORDING, or kinds to repair together, such as
    /// norms+router. Repeat it for more
    #[arg(long, value_name = "REPAIR")]
    repair: Vec<Repair>,
    #[command(flatten)]
    comparison: super::compare::Arguments,
    #[command(flatten)]
    model: ModelArguments,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.comparison.folder()
    }

    pub fn settle(self) -> ExplainPlan {
        let names_model = self.model.model.is_some();
        ExplainPlan {
            comparison: self.comparison.settle(),
            model: self.model.settle(),
            names_model,
            repairs: self.repair,
        }
    }
}

pub fn run(arguments: Arguments, Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    let (folder, plan) = (arguments.folder(), arguments.settle());
    let summary = explain::explain(session, &plan, &folder.destination(invocation))?;
    if folder.json {
        return terminal.print_json(&summary);
    }
    let verdict = match summary.finding.verdict {
        Verdict::Localised => "LOCALISED",
        Verdict::Spread => "SPREAD",
        Verdict::Sound => "SOUND",
        Verdict::Undetermined => "UNDETERMINED",
    };
    // An undetermined verdict is explained by the rules that were not met.
    let is_shown =
        |rule: &&str| summary.finding.verdict == Verdict::Undetermined || rule.starts_with(&verdict.to_lowercase());
    let rules: Vec<String> = summary.rule.split(". ").filter(is_shown).map(str::to_owned).collect();
    terminal.print(&findings::paragraphs(&[
        findings::sides(&summary.comparison),
        [findings::verdict(&summary.comparison, &plan.comparison.rule), findings::origin(&summary.comparison)]
            .join("\n"),
        suspects(&summary),
        pattern(&summary),
        list("Not checked", &summary.unchecked),
        dump_whole(&summary),
        summary.routing.as_ref().map_or(String::new(), routing),
        repairs(&summary.repairs),
        list("Notes", &summary.notes),
        format!("{verdict}: {}\n{}", printable(&summary.finding.reason), list("The rule", &rules)),
    ]));
    terminal.note_results(&summary.out);
    Ok(())
}

fn suspects(Summary { suspects, stages, stages_checked, model, comparison, .. }: &Summary) -> String {
    let unchecked = if stages_checked < stages { format!(" (of {stages})") } else { String::new() };
    let (stages, model) = (format!("the {stages_checked} stages checked{unchecked}"), printable(model));
    let precision = printable(comparison.candidate.precision.as_deref().unwrap_or("its precision"));
    match (suspects.len(), stages_checked) {
        (0, 0) => return "No operation could be recomputed, so none is cleared or suspected.".into(),
        (0, _) => {
            return format!("No suspects: recomputed with {model}, {stages} are within what {precision} explains.");
        }
        _ => {}
    }
    let row = |error: &OwnError| {
        [
            stage(error.layer, error.stage),
            error.check.into(),
            figure(error.median),
            figure(error.median_limit),
            figure(error.worst),
            figure(error.worst_limit),
            format!("{}/{}", error.rows_beyond, error.rows),
            error.item.to_string(),
            error.position.to_string(),
            error.decode_position.map_or("-".into(), |at| at.to_string()),
        ]
    };
    let titles = [
        "suspect",
        "check",
        "median error",
        "limit",
        "worst error",
        "limit",
        "rows beyond",
        "item",
        "position",
        "decode",
    ];
    let rows: Vec<_> =
        [titles.map(str::to_owned)].into_iter().chain(suspects.iter().take(SHOWN_SUSPECTS).map(row)).collect();
    let mut by_stage = Vec::<(&str, usize)>::new();
    for suspect in suspects {
        match by_stage.iter_mut().find(|(stage, _)| *stage == suspect.stage) {
            Some((_, count)) => *count += 1,
            None => by_stage.push((suspect.stage, 1)),
        }
    }
    let counts: Vec<String> = by_stage.iter().map(|(stage, count)| format!("{count} {stage}")).collect();
    let more = format!("\nThe table `own-errors` lists every suspect: {}.", counts.join(", "));
    format!(
        "Recomputed with {model}, {} of {stages} {} beyond what {precision} explains:\n{}{}",
        suspects.len(),
        if suspects.len() == 1 { "is" } else { "are" },
        columns(&rows, "<<>>>>>>>>"),
        if suspects.len() > SHOWN_SUSPECTS { &more } else { "" }
    )
}

fn pattern(Summary { pattern, suspects, .. }: &Summary) -> String {
    let multiple = |error: &OwnError| {
        Some(format!("{} is {} times the recomputed one.", stage(error.layer, error.stage), figure(error.factor?)))
    };
    let multiples = suspects.iter().filter_map(multiple).take(SHOWN_SUSPECTS);
    Vec::from_iter(pattern.iter().map(|pattern| format!("The pattern: {pattern}.")).chain(multiples)).join("\n")
}

fn dump_whole(Summary { dump_whole, .. }: &Summary) -> String {
    let stages: Vec<String> = dump_whole.iter().map(|name| stage(name.layer, name.stage)).collect();
    let layers: BTreeSet<usize> = dump_whole.iter().filter_map(|name| name.layer).collect();
    let has = |stage: &str| dump_whole.iter().any(|name| name.stage == stage);
    let layers: Vec<String> = layers.iter().map(usize::to_string).collect();
    let flag = match &layers[..] {
        _ if stages.is_empty() => return String::new(),
        [_, ..] if !has("final_norm") && (!has("embed") || layers[0] == "0") => {
            format!("--whole-layers {}", layers.join(","))
        }
        [] if !has("final_norm") => "--whole-layers 0".into(),
        _ => "--stages whole".into(),
    };
    format!("To check further, record the candidate with these stages whole ({flag}):\n  {}", stages.join(", "))
}

fn routing(share: &RoutingShare) -> String {
    let other = if share.rerun == "candidate" { "reference" } else { "candidate" };
    format!(
        "Routing's share is {}: {} of expert sets differ. With the {other}'s experts replayed on the {},\n\
         the KL goes from {} to {}, and the flips from {} to {}.",
        percent(share.share),
        percent(share.sets_changed),
        share.rerun,
        figure(share.kl),
        figure(share.kl_replayed),
        count(share.flips),
        count(share.flips_replayed),
    )
}

fn repairs(repairs: &[RepairRow]) -> String {
    let share = |value: Option<f64>, low: Option<f64>, high: Option<f64>| {
        let interval = low.zip(high).map(|(low, high)| format!("{} to {}", percent(low), percent(high)));
        [percent(value), interval.unwrap_or(NOT_MEASURED.into())]
    };
    let row = |row: &RepairRow| {
        let shares = [
            share(row.remaining, row.remaining_low, row.remaining_high),
            share(row.median_remaining, row.median_remaining_low, row.median_remaining_high),
        ];
        [&[row.repair.clone()][..], &tally_cells(&row.tally), &shares.concat()].concat()
    };
    let titles = [
        "repaired",
        "flips",
        "near-ties",
        "hard",
        "worst gap",
        "KL",
        "remaining",
        "95% interval",
        "of the median",
        "95% interval",
    ]
    .map(str::to_owned)
    .to_vec();
    let rows: Vec<_> = [titles].into_iter().chain(repairs.iter().map(row)).collect();
    if repairs.len() > 1 { columns(&rows, "<>>>>>>>>>") } else { String::new() }
}
