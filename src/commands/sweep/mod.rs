mod findings;
mod forecast;
mod sets;

use anyhow::Result;
use clap::ValueEnum;
use kengine_store::Destination;
use kengine_store::plan::{Design, Method, Mode, Plan, Scope, SweepPlan};
use kengine_study::sweep;

use super::Context;
use crate::arguments::{CorpusArguments, FolderArguments, ModelArguments, OutputArguments, count};
use crate::terminal::Terminal;

/// A sweep's batches are larger than other jobs', so that the tokens of many cells share each read of the weights.
const BATCH_TOKENS: usize = 2048;

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    /// Leave the expert's term out
    Zero,
    /// Drop its slot, and renormalise if the model does
    RouteAround,
    /// Run another expert at its weight
    Swap,
    /// Exclude it before top-k, as pruning does
    Mask,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScopeName {
    /// At every position at once
    Sequence,
    /// At one token at a time. Far cheaper, but blind to effects through later tokens
    Token,
}

#[derive(Clone, Copy, ValueEnum)]
enum MethodName {
    /// Run the model again for each cell
    Exact,
    /// Estimate all cells at once, for a few plain runs
    Gradient,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// How the effects are found
    #[arg(long, value_enum, default_value = "exact")]
    method: MethodName,
    /// For gradients: the backward passes with tokens drawn from the model, beside the one with the text's own [default: 2]
    #[arg(long, value_name = "N", value_parser = count(..=Design::MAX_DRAWS as u64))]
    draws: Option<usize>,
    /// How an expert is taken out
    #[arg(long, value_enum, default_value = "zero")]
    mode: ModeName,
    /// Where it is taken out
    #[arg(long, value_enum, default_value = "sequence")]
    scope: ScopeName,
    /// The layers to sweep, such as 3,22 [default: all]
    #[arg(long, value_name = "LIST")]
    layers: Option<String>,
    /// The experts to sweep in each, such as 0-3 [default: all]
    #[arg(long, value_name = "LIST")]
    experts: Option<String>,
    /// The expert that a swap runs instead [default: one drawn for each cell from --seed]
    #[arg(long, value_name = "EXPERT", value_parser = count(..=u32::MAX as u64))]
    replacement: Option<usize>,
    /// At token scope: estimate each cell from at most N of the tokens that it changes
    #[arg(long, value_name = "N", value_parser = count(1..))]
    samples: Option<usize>,
    /// For gradients or token scope: measure the N strongest cells again, exactly and at sequence scope
    #[arg(long, value_name = "N", default_value_t = 0)]
    confirm: usize,
    /// For gradients: measure N random cells exactly, and say how well the estimates agree
    #[arg(long, value_name = "N", default_value_t = 0)]
    audit: usize,
    /// Only say what the sweep would cost. The model needs only its config, and --input may be left out
    #[arg(long, conflicts_with = "show_tokens")]
    dry_run: bool,
    /// Ablate nothing, and give only frequency, mean gate, mean norm and REAP, in one pass
    #[arg(long, conflicts_with_all = ["method", "mode", "scope", "replacement", "samples", "confirm", "together"])]
    proxies_only: bool,
    /// Instead of a map, ablate these cells at once, such as 3:7,5:1, and compare with random sets
    #[arg(long, value_name = "CELLS", conflicts_with_all = ["layers", "experts", "confirm"])]
    together: Option<String>,
    /// The random sets, each with as many experts from the same layers. As many again are matched in routing frequency
    #[arg(long, value_name = "N", default_value_t = 20, requires = "together", value_parser = count(..=Design::MAX_RANDOM_SETS as u64))]
    random_sets: usize,
    #[command(flatten)]
    corpus: CorpusArguments,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    output: OutputArguments,
    /// Begin an unfinished sweep again. Without it the same command resumes, even with --force
    #[arg(long, help_heading = "Output")]
    pub restart: bool,
}

impl Arguments {
    pub fn folder(&self) -> FolderArguments {
        self.output.folder.clone()
    }

    pub fn settle(mut self) -> Result<SweepPlan> {
        self.model.batch_tokens.get_or_insert(BATCH_TOKENS);
        let Self { layers, experts, replacement, samples, confirm, proxies_only, together, random_sets, .. } = self;
        let mode = match self.mode {
            ModeName::Zero => Mode::Zero,
            ModeName::RouteAround => Mode::RouteAround,
            ModeName::Swap => Mode::Swap,
            ModeName::Mask => Mode::Mask,
        };
        let scope = match self.scope {
            ScopeName::Sequence => Scope::Sequence,
            ScopeName::Token => Scope::Token,
        };
        let (method, default_draws) = match self.method {
            MethodName::Exact => (Method::Exact, 0),
            MethodName::Gradient => (Method::Gradient, Design::DEFAULT_DRAWS),
        };
        let (seed, model) = (self.corpus.seed, self.model.settle());
        let input = if self.dry_run { self.corpus.items.settle(seed) } else { self.corpus.input()? };
        let matched_sets = if together.is_some() { random_sets } else { 0 };
        Ok(SweepPlan {
            format: self.output.format(),
            model,
            input,
            by: self.corpus.by,
            shard: self.corpus.shard,
            design: Design {
                mode,
                scope,
                layers,
                experts,
                replacement,
                samples,
                confirm,
                together,
                random_sets,
                proxies_only,
                seed,
                method,
                draws: self.draws.unwrap_or(default_draws),
                audit: self.audit,
                matched_sets,
            },
        })
    }
}

pub fn run(arguments: Arguments, context @ Context { session, terminal, invocation, .. }: &Context) -> Result<()> {
    if arguments.corpus.items.show_tokens {
        let json = arguments.folder().json;
        return super::tokens::show(&Plan::Sweep(arguments.settle()?), json, context);
    }
    let folder = arguments.folder();
    if arguments.dry_run {
        let forecast = sweep::dry_run(session, &arguments.settle()?)?;
        if folder.json {
            return terminal.print_json(&forecast);
        }
        terminal.print(&forecast::describe(&forecast));
        return Ok(());
    }
    let destination = Destination { restart: arguments.restart, ..folder.destination(invocation) };
    show(&sweep::sweep(session, &arguments.settle()?, &destination)?, folder.json, terminal)
}

pub fn show(summary: &sweep::Summary, json: bool, terminal: &Terminal) -> Result<()> {
    if json {
        return terminal.print_json(summary);
    }
    terminal.print(&findings::describe(summary));
    terminal.note_results(&summary.out);
    Ok(())
}
