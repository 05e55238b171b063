//! A loaded model, with its tokenizer and the settings that one job runs it with.

use std::sync::Arc;

use anyhow::{Result, ensure};
use kengine_base::{CancelToken, Classify, ErrorKind, Reporter};
use kengine_corpus::Encoder;
use kengine_engine::{
    Batch, BatchRow, Checkpoint, Device, Kernel, Lens, Model, ModelInfo, Operation, Placement, Precision, Precisions,
    Tokenizer,
};
use kengine_host::ModelView;
use kengine_store::plan::{ModelPlan, Plan};
use kengine_store::{Guard, ModelRecord, RunRecord, caveats};

use crate::locate::Located;

/// The KV cache budget on a system that does not say how much memory is free.
const FALLBACK_CACHE_BYTES: usize = 1 << 30;

/// The parts of a model that take time or memory to load. All jobs that run the model on one device share them.
struct Resident {
    checkpoint: Checkpoint,
    engine: Box<dyn Model>,
    tokenizer: Option<Arc<Tokenizer>>,
    revision: Option<String>,
    placement: Placement,
}

/// A model with one job's settings. A clone shares the weights.
#[derive(Clone)]
pub struct LoadedModel {
    resident: Arc<Resident>,
    /// The plan that the model was requested with, with its KV cache budget filled in.
    pub(crate) plan: ModelPlan,
    pub(crate) view: ModelView,
}

pub(crate) fn kernel_named(name: Option<&str>) -> Result<Kernel> {
    name.map_or(Ok(Kernel::fastest()), Kernel::named)
}

fn placement(plan: &ModelPlan) -> Result<Placement> {
    ensure!(plan.device == Device::Cpu || !plan.precision.uses(Precision::Int8), "int8 runs only on the CPU");
    let threads = plan.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    Ok(Placement {
        device: plan.device,
        kernel: kernel_named(plan.kernel.as_deref())?,
        threads,
        batch_tokens: plan.batch_tokens,
    })
}

/// Finds a model's small files, and loads its tokenizer.
pub(crate) fn without_weights<'a>(
    plan: &'a ModelPlan,
    reporter: &'a dyn Reporter,
) -> Result<(Located<'a>, Option<Tokenizer>)> {
    let located = Located::find(&plan.name, reporter).classify(ErrorKind::Model)?;
    let tokenizer = located.text().tokenizer().classify(ErrorKind::Model)?;
    Ok((located, tokenizer))
}

impl LoadedModel {
    /// Loads a model. `prepare` is called before the weights are downloaded or uploaded, and can refuse the job.
    pub(crate) fn open<T>(
        plan: &ModelPlan,
        reporter: &dyn Reporter,
        cancel: &CancelToken,
        prepare: impl FnOnce(&Encoder) -> Result<T>,
    ) -> Result<(Self, T)> {
        let placement = placement(plan)?;
        placement.device.check()?;
        let (located, tokenizer) = without_weights(plan, reporter)?;
        let prepared = prepare(&Encoder::new(plan, located.info(), located.text(), tokenizer.as_ref()))?;
        let (revision, tokenizer) = (located.revision.clone(), tokenizer.map(Arc::new));
        let mut checkpoint = located.into_checkpoint().classify(ErrorKind::Model)?;
        if let Some(epsilon) = plan.latent_norm_eps {
            checkpoint = checkpoint.with_latent_epsilon(epsilon)?;
        }
        if let towers @ [_, ..] = &checkpoint.towers()[..] {
            reporter.note(&format!(
                "Only the language model runs. The vision and audio towers are skipped: {}.",
                towers.join(", ")
            ));
        }
        let engine = placement.load(&checkpoint, cancel).classify(ErrorKind::Model)?;
        Ok((Self::new(Arc::new(Resident { checkpoint, engine, tokenizer, revision, placement }), plan), prepared))
    }

    fn new(resident: Arc<Resident>, plan: &ModelPlan) -> Self {
        let Resident { checkpoint, engine, tokenizer, placement, .. } = &*resident;
        let lens = Arc::new(Lens::new(checkpoint, placement.kernel, plan.precision));
        let view = ModelView { info: checkpoint.info().clone(), tokenizer: tokenizer.clone(), lens };
        // The other half of the free memory is left for activations, the probes and other programs.
        let by_memory = || engine.spare_bytes().map_or(FALLBACK_CACHE_BYTES, |spare| spare / 2);
        let plan = ModelPlan { cache_bytes: Some(plan.cache_bytes.unwrap_or_else(by_memory)), ..plan.clone() };
        Self { resident, plan, view }
    }

    /// Returns this model with the settings of `plan`, or `None` if that plan needs the weights to be loaded again.
    pub(crate) fn serving(&self, plan: &ModelPlan) -> Option<Self> {
        let key = |Placement { device, kernel, threads, batch_tokens }| {
            (device, kernel.name(), threads, (device != Device::Cpu).then_some(batch_tokens))
        };
        let is_same = (&plan.name, plan.latent_norm_eps) == (&self.plan.name, self.plan.latent_norm_eps)
            && key(placement(plan).ok()?) == key(self.resident.placement);
        (is_same && self.check_weights().is_ok()).then(|| Self::new(self.resident.clone(), plan))
    }

    pub(crate) fn in_precision(&self, precision: Precisions) -> Self {
        Self::new(self.resident.clone(), &ModelPlan { precision, ..self.plan.clone() })
    }

    /// Returns a model that takes the precision and the weights of `donor` for these kinds of operation.
    pub(crate) fn repaired(&self, donor: &Self, kinds: &[Operation], cancel: &CancelToken) -> Result<Self> {
        let mut plan = self.plan.clone();
        kinds.iter().for_each(|&kind| *plan.precision.of_mut(kind) = donor.plan.precision.of(kind));
        if kinds.is_empty() || self.record().is_same_model(&donor.record()) {
            return Ok(Self::new(self.resident.clone(), &plan));
        }
        let Resident { checkpoint, tokenizer, revision, placement, .. } = &*self.resident;
        let checkpoint = checkpoint.clone().graft(donor.checkpoint(), kinds)?;
        let (engine, tokenizer, revision) = (placement.load(&checkpoint, cancel)?, tokenizer.clone(), revision.clone());
        Ok(Self::new(Arc::new(Resident { checkpoint, engine, tokenizer, revision, placement: *placement }), &plan))
    }

    pub fn info(&self) -> &ModelInfo {
        &self.view.info
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.view.tokenizer.as_deref()
    }

    pub fn shared_tokenizer(&self) -> Option<Arc<Tokenizer>> {
        self.view.tokenizer.clone()
    }

    pub fn engine(&self) -> &dyn Model {
        &*self.resident.engine
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.resident.checkpoint
    }

    pub(crate) fn kernel(&self) -> Kernel {
        self.resident.placement.kernel
    }

    pub fn encoder(&self) -> Encoder<'_> {
        Encoder::new(&self.plan, self.info(), self.checkpoint().text(), self.tokenizer())
    }

    /// Makes a batch of these rows in the job's precision.
    pub(crate) fn batch(&self, rows: Vec<BatchRow>) -> Batch {
        Batch::new(rows, self.plan.precision)
    }

    /// Returns the number of bytes that the KV caches in flight may take together.
    pub(crate) fn cache_budget(&self) -> usize {
        self.plan.cache_bytes.unwrap_or(FALLBACK_CACHE_BYTES)
    }

    pub(crate) fn protect(&self, guard: &Guard) -> Result<()> {
        self.checkpoint().files().iter().try_for_each(|file| guard.reads("model", file))
    }

    /// Fails if a weight file has changed since it was opened. Every batch makes this check, and a job with the user's
    /// probes makes it once more at its end, since probes read weights too.
    pub(crate) fn check_weights(&self) -> Result<()> {
        self.checkpoint().weight_files().check()
    }

    /// Warns if the precision is not f32. A job that measures an effect calls this before it starts.
    pub(crate) fn warn_of_rounding(&self, reporter: &dyn Reporter) {
        if let Some(caveat) = caveats::rounding(&self.plan.precision.to_string()) {
            reporter.note(&format!("warning: {caveat}"));
        }
    }

    pub(crate) fn record(&self) -> ModelRecord {
        ModelRecord::new(&self.plan.name, self.resident.revision.as_deref(), self.info(), self.checkpoint().identity())
    }

    /// Returns the record of a job that runs `plan` on this model.
    pub(crate) fn run_record(&self, mut plan: Plan) -> RunRecord {
        if let Some(model) = plan.model_mut() {
            model.clone_from(&self.plan);
        }
        let Placement { device, kernel, threads, .. } = self.resident.placement;
        RunRecord {
            model: Some(self.record()),
            kernel: Some(if let Device::Cuda(_) = device { "cuda" } else { kernel.name() }.into()),
            threads: Some(threads),
            ..RunRecord::new(plan)
        }
    }
}
