use std::path::PathBuf;

use anyhow::Result;
use kengine_store::plan::{InputFormat, Plan, ScorePlan};
use kengine_study::score::{self, Figures, Summary};

use super::Context;
use crate::arguments::{CorpusArguments, FolderArguments, JobArguments};
use crate::terminal::numbers::{figure, interval, percent};
use crate::terminal::{Terminal, columns, group_name};

#[derive(clap::Args)]
pub struct Arguments {
    /// Compare with this model, which must have the same vocabulary: the paired change in NLL, and KL(this ‖ --model)
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    /// Do not run the untouched model beside probes that write. It halves the time, and gives no KL
    #[arg(long, conflicts_with = "against")]
    probed_only: bool,
    /// Follow llama-perplexity: read running text, cut it into whole windows, and score the second half of each
    #[arg(long, requires = "input", conflicts_with_all = ["chat", "input_format"])]
    llama_perplexity: bool,
    /// Also write the log-probabilities, for `llama-perplexity --kl-divergence` and `kengine compare`. It implies --llama-perplexity
    #[arg(long, value_name = "FILE", requires = "input", conflicts_with_all = ["chat", "input_format", "shard"])]
    kl_divergence_base: Option<PathBuf>,
    #[command(flatten)]
    corpus: CorpusArguments,
    #[command(flatten)]
    job: JobArguments,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.job.output.folder.clone()
    }

    pub fn settle(self) -> Result<ScorePlan> {
        let (mut input, (model, probes, format)) = (self.corpus.input()?, self.job.settle());
        if self.llama_perplexity || self.kl_divergence_base.is_some() {
            (input.reading.llama_perplexity, input.reading.format) = (true, Some(InputFormat::Text));
        }
        let CorpusArguments { by, seed, shard, .. } = self.corpus;
        Ok(ScorePlan {
            model,
            input,
            probes,
            format,
            by,
            seed,
            shard,
            against: self.against,
            probed_only: self.probed_only,
            kl_base: self.kl_divergence_base,
        })
    }
}

pub fn run(arguments: Arguments, context @ Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    if arguments.corpus.items.show_tokens {
        let json = arguments.folder().json;
        return super::tokens::show(&Plan::Score(arguments.settle()?), json, context);
    }
    let (folder, plan) = (arguments.folder(), arguments.settle()?);
    show(&score::score(session, &plan, &folder.destination(invocation))?, folder.json, terminal)
}

pub fn show(summary: &Summary, json: bool, terminal: &Terminal) -> Result<()> {
    if json {
        return terminal.print_json(summary);
    }
    let names = if summary.against.is_some() { ["--against", "--model"] } else { ["untouched", "with the probes"] };
    terminal.print(&table(summary, names[1]));
    if summary.figures.kl.is_some() {
        terminal.print(&format!("\n{}", comparison(&summary.figures, names)));
    }
    terminal.note_results(&summary.out);
    Ok(())
}

/// `altered` names the model that the figures are of, where there are two.
fn table(Summary { figures: all, labels, .. }: &Summary, altered: &str) -> String {
    type Column = (&'static str, bool, fn(&Figures) -> String);
    let (has_choices, has_change) = (all.questions.is_some(), all.kl.is_some());
    let every: [Column; 9] = [
        ("items", true, |of| of.items.to_string()),
        ("tokens", true, |of| of.tokens.to_string()),
        ("NLL", true, |of| figure(of.nll)),
        ("perplexity", true, |of| figure(of.perplexity)),
        ("tokens right", true, |of| percent(of.token_accuracy)),
        ("choices right", has_choices, |of| percent(of.choice_accuracy)),
        ("ΔNLL", has_change, |of| figure(of.delta_nll)),
        ("95% interval", has_change, |of| interval(of.delta_nll_low, of.delta_nll_high)),
        ("KL", has_change, |of| figure(of.kl)),
    ];
    let shown: Vec<Column> = every.into_iter().filter(|column| column.1).collect();
    let row = |name: String, of: &Figures| [name].into_iter().chain(shown.iter().map(|column| column.2(of))).collect();
    let corner = if has_change { altered } else { "" };
    let titles = [corner].into_iter().chain(shown.iter().map(|column| column.0)).map(str::to_owned).collect();
    let mut rows: Vec<Vec<String>> = vec![titles, row("all".into(), all)];
    rows.extend(labels.iter().map(|part| row(group_name(&part.label, part.value.as_deref()), &part.figures)));
    columns(&rows, &format!("<{}", ">".repeat(shown.len())))
}

/// The untouched model beside the altered one, under these titles.
pub fn comparison(of: &Figures, [untouched, altered]: [&str; 2]) -> String {
    let mut rows = vec![
        [String::new(), untouched.into(), altered.into()],
        ["NLL".into(), figure(of.untouched_nll), figure(of.nll)],
        ["perplexity".into(), figure(of.untouched_perplexity), figure(of.perplexity)],
        ["tokens right".into(), percent(of.untouched_token_accuracy), percent(of.token_accuracy)],
    ];
    if of.questions.is_some() {
        rows.push(["choices right".into(), percent(of.untouched_choice_accuracy), percent(of.choice_accuracy)]);
    }
    let range = match of.delta_nll_low {
        Some(_) => format!("95% interval {}", interval(of.delta_nll_low, of.delta_nll_high)),
        None => "an interval needs 5 items".into(),
    };
    let quantiles = of.kl_median.map_or(String::new(), |median| {
        format!(
            "\nThe KL has a median of {}, a 99th percentile of {} and a 99.9th of {}.",
            figure(median),
            figure(of.kl_p99),
            figure(of.kl_p999)
        )
    });
    format!(
        "{}\nThe NLL changes by {} nats a token ({range}), with a KL of {}.{quantiles}\nThe likeliest token flips at \
         {} of {} positions, and is the same at {}.",
        columns(&rows, "<>>"),
        figure(of.delta_nll),
        figure(of.kl),
        of.flips.unwrap_or(0),
        of.tokens,
        percent(of.same_top)
    )
}
