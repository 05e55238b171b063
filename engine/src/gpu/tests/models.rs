//! Whole tiny models, and what they ask of the device.

use anyhow::Result;
use kengine_base::{CancelToken, ErrorKind};

use super::{Target, assert_same_bits, backends, emulator, open, portable, random_matrix, repository, target};
use crate::adjoints::Adjoints;
use crate::architecture::{Layer, Projections, ScanShape, Sparsity};
use crate::backend::{CacheSlot, Retention};
use crate::gpu::Gpu;
use crate::gpu::residency::FIXED_BYTES;
use crate::model::OnBackend;
use crate::{
    Access, Batch, BatchRow, Checkpoint, Context, Goal, Hooks, Loss, Matrix, Model, NoHooks, Precision, Precisions,
    Row, Site, Stage, Traffic,
};

fn all_models() -> Vec<String> {
    let names = |folder: &'static str| {
        let entries = repository().join("tests/fixtures/models").join(folder).read_dir().unwrap().flatten();
        entries.map(move |entry| format!("{folder}{}", entry.file_name().display()))
    };
    let files = names("gguf/").chain(names("gguf-families/")).filter(|name| !name.contains("00002-of"));
    let names: Vec<_> = names("").filter(|name| !name.starts_with("gguf")).chain(files).collect();
    assert!(names.len() > 40);
    names
}

fn load<B: Adjoints + 'static>(backend: B, checkpoint: &Checkpoint) -> Box<dyn Model> {
    let (pool, files) = (rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap(), checkpoint.weight_files());
    Box::new(OnBackend::new(
        backend,
        portable(),
        checkpoint.architecture.clone(),
        files.clone(),
        pool,
        CancelToken::default(),
    ))
}

fn models(target: Target, checkpoint: &Checkpoint) -> [Box<dyn Model>; 2] {
    let (gpu, cpu) = backends(target, checkpoint);
    [load(gpu, checkpoint), load(cpu, checkpoint)]
}

fn rows(positions: impl IntoIterator<Item = u32>, context: Context, seed: u32) -> Vec<BatchRow> {
    let row = |position: u32| Row { pass: 0, item: seed, position, token: (position * 37 + seed) % 53 };
    positions.into_iter().map(|position| BatchRow { row: row(position), context, wants_logits: true }).collect()
}

/// Keeps every gradient, and the logits that it is given.
#[derive(Default)]
struct Results(Vec<(String, Matrix)>);

impl Hooks for Results {
    fn access(&self, site: Site) -> Option<Access> {
        matches!(site, Site::Gradient { .. } | Site::Logits).then_some(Access::Read)
    }

    fn matrix(&mut self, site: Site, _: &[Row], values: &mut Matrix) -> Result<()> {
        self.0.push((format!("{site:?}, number {}", self.0.len()), values.clone()));
        Ok(())
    }
}

fn assert_same_results([gpu, cpu]: [Results; 2], case: &str) {
    assert!(gpu.0.len() == cpu.0.len() && !cpu.0.is_empty(), "{case}");
    gpu.0.iter().zip(&cpu.0).for_each(|((site, gpu), (_, cpu))| assert_same_bits(gpu, cpu, &format!("{case}, {site}")));
}

/// Prefills `length` tokens, and then runs a batch that decodes, branches and extends a fork.
fn forward(model: &dyn Model, length: u32, precision: Precision) -> Results {
    let (cache, mut results) = (model.open_cache_with_history(), Results::default());
    let mut run = |rows| model.forward(Batch::new(rows, Precisions::all(precision)), &mut results, &mut |_, _| Ok(()));
    run(rows(0..length, Context::Extend(cache.id()), 5)).unwrap();
    let fork = model.fork_cache(cache.id(), length as usize - 3).unwrap();
    let mixed = [
        rows([length], Context::Extend(cache.id()), 5),
        rows([0, 2, length - 1], Context::Branch(cache.id()), 6),
        rows(length - 3..length - 1, Context::Extend(fork.id()), 7),
    ];
    run(mixed.concat()).unwrap();
    run(rows([length + 1], Context::Extend(cache.id()), 5)).unwrap();
    results
}

fn backward(model: &dyn Model, lengths: [u32; 2]) -> Results {
    let (caches, mut results) = ([model.open_cache(), model.open_cache()], Results::default());
    let items = [0, 1].map(|item| rows(0..lengths[item], Context::Extend(caches[item].id()), item as u32));
    let goal = |&row: &usize| Goal { gold: Some(row as u32 % 53), uniforms: vec![[0.3, 0.8]], reference: Vec::new() };
    let (batch, losses) = (Batch::new(items.concat(), Precisions::F32), [Loss::Gold, Loss::Draw(0)]);
    model.differentiate(batch, &losses, &mut results, &mut |rows, _| Ok(rows.iter().map(goal).collect())).unwrap();
    results
}

#[test]
fn every_family_and_format_gives_the_logits_of_the_cpu() {
    for name in all_models() {
        let models = models(target(), &open(&name));
        for (length, precision) in [(18, Precision::F32), (5, Precision::Bf16)] {
            let results = models.each_ref().map(|model| forward(&**model, length, precision));
            assert_same_results(results, &format!("{name} in {precision:?}"));
        }
    }
}

#[test]
fn every_family_and_format_gives_the_gradients_of_the_cpu() {
    for name in all_models() {
        assert_same_results(models(target(), &open(&name)).map(|model| backward(&*model, [11, 2])), &name);
    }
}

#[test]
fn forks_branches_and_gradients_cross_pages_and_snapshots() {
    for name in ["qwen3_next", "nemotron_h-latent", "deepseek_v32"] {
        let models = models(target(), &open(name));
        assert_same_results(models.each_ref().map(|model| forward(&**model, 68, Precision::F32)), name);
        assert_same_results(models.map(|model| backward(&*model, [66, 1])), name);
    }
}

/// Runs the checkpoint's first scan and its adjoint, with its channels divided into heads of another shape.
fn reshaped_scan<B: Adjoints>(backend: &B, checkpoint: &Checkpoint, [key_size, value_size]: [usize; 2]) -> Vec<Matrix> {
    let mut scan = checkpoint.architecture.scans().next().unwrap().clone();
    let width = 2 * key_size + value_size + scan.input_width() - scan.shape.channels();
    scan.shape = ScanShape { heads: 1, groups: 1, key_size, value_size, taps: 2 };
    // Any weights will do for the convolution, if there are enough of them.
    scan.convolution = checkpoint.architecture.embedding.clone();
    assert!(checkpoint.architecture.tensors.size(&scan.convolution) >= scan.shape.channels() * scan.shape.taps);
    scan.convolution_bias = None;
    scan.inputs = vec![crate::architecture::Columns { projection: 0, period: width, range: 0..scan.input_width() }];
    let rows = Vec::from_iter((0..5).map(|position| CacheSlot { cache: 0, position, stored: true }));
    let projected = backend.upload(random_matrix(0, rows.len(), width)).unwrap();
    let caches = &mut [(&mut B::Cache::default(), Retention::default())];
    let output = backend.scan(&[&projected], &scan, &rows, caches, Precision::F32).unwrap();
    let gradients = backend.scan_adjoint(&output, &[&projected], &scan, &rows).unwrap();
    gradients.into_iter().chain([output]).map(|tensor| backend.download(tensor).unwrap()).collect()
}

#[test]
fn scans_with_wide_heads() {
    for name in ["qwen3_next", "nemotron_h"] {
        for sizes in [[1, 1], [15, 63], [16, 64], [17, 65], [128, 128], [33, 257]] {
            let checkpoint = open(name);
            let (gpu, cpu) = backends(target(), &checkpoint);
            for (gpu, cpu) in
                reshaped_scan(&gpu, &checkpoint, sizes).iter().zip(reshaped_scan(&cpu, &checkpoint, sizes))
            {
                assert_same_bits(gpu, &cpu, &format!("{name} with {sizes:?}"));
            }
        }
    }
}

fn traffic_of(model: &dyn Model, work: impl FnOnce()) -> Traffic {
    let before = model.traffic();
    work();
    let after = model.traffic();
    Traffic {
        launches: after.launches - before.launches,
        downloads: after.downloads - before.downloads,
        bytes_to_device: after.bytes_to_device - before.bytes_to_device,
        bytes_to_host: after.bytes_to_host - before.bytes_to_host,
    }
}

/// Returns the traffic of each layer, for a batch of this many sequences of this length.
fn traffic_by_layer(model: &dyn Model, [sequences, length]: [u32; 2], hooks: &mut dyn Hooks) -> Vec<Traffic> {
    let caches = Vec::from_iter((0..sequences).map(|_| model.open_cache()));
    let rows: Vec<_> =
        caches.iter().zip(0..).flat_map(|(cache, seed)| rows(0..length, Context::Extend(cache.id()), seed)).collect();
    let mut state = None;
    let up_to = |layer: usize| {
        let batch =
            Batch { resume: state.take(), pause_before: Some(layer), ..Batch::new(rows.clone(), Precisions::F32) };
        traffic_of(model, || state = model.forward(batch, hooks, &mut |_, _| Ok(())).unwrap())
    };
    (0..=model.info().layers).map(up_to).collect::<Vec<_>>().split_off(1)
}

#[test]
fn a_layer_takes_at_most_20_launches_and_downloads_only_what_the_host_chooses_from() {
    for name in all_models() {
        let checkpoint = open(&name);
        let [model, _] = models(target(), &checkpoint);
        for shape @ [sequences, length] in [[1, 1], [7, 1], [1, 9]] {
            for (traffic, layer) in
                traffic_by_layer(&*model, shape, &mut NoHooks).iter().zip(&checkpoint.architecture.layers)
            {
                let (routers, scores) =
                    (usize::from(layer.moe().is_some()), usize::from(picks_positions(layer, length)));
                let values = routers * model.info().experts + scores * length as usize;
                assert!((1..=20).contains(&traffic.launches), "{name}: {traffic:?}");
                assert_eq!(traffic.downloads, routers + scores, "{name}");
                assert_eq!(traffic.bytes_to_host, (sequences * length) as usize * values * 4, "{name}");
            }
        }
    }
}

fn picks_positions(layer: &Layer, length: u32) -> bool {
    let Some(Projections::Latent(latent)) = layer.attention().map(|attention| &attention.projections) else {
        return false;
    };
    matches!(&latent.sparsity, Sparsity::Own(indexer) if length as usize > indexer.top_k)
}

struct Subscriber(Site, Access);

impl Hooks for Subscriber {
    fn access(&self, site: Site) -> Option<Access> {
        (site == self.0).then_some(self.1)
    }
}

#[test]
fn any_other_tensor_crosses_only_for_its_subscriber() {
    let [model, _] = models(target(), &open("tiny"));
    let (stage, bytes) = (|stage| Site::Stage { stage, layer: Some(1) }, 9 * model.info().hidden_size * 4);
    let [_, plain] = [0, 1].map(|_| traffic_by_layer(&*model, [1, 9], &mut NoHooks));
    for (site, access, [to_host, to_device]) in [
        (stage(Stage::MoeIn), Access::Read, [bytes, 0]),
        (stage(Stage::ResidOut), Access::Write, [bytes, bytes]),
        (stage(Stage::Router), Access::Write, [0, 0]),
    ] {
        let traffic = traffic_by_layer(&*model, [1, 9], &mut Subscriber(site, access));
        assert_eq!((traffic[0], traffic[2]), (plain[0], plain[2]), "{site:?}");
        assert_eq!(traffic[1].bytes_to_host - plain[1].bytes_to_host, to_host, "{site:?}");
        assert_eq!(traffic[1].bytes_to_device - plain[1].bytes_to_device, to_device, "{site:?}");
    }
}

#[test]
fn a_cache_without_history_does_not_keep_its_batch_alive() {
    let checkpoint = open("qwen3_next");
    let (gpu, _) = backends(Target::Emulator(emulator(None)), &checkpoint);
    let (driver, model) = (gpu.queue.driver.clone(), load(gpu, &checkpoint));
    let held = [4, 4, 40].map(|length| {
        let (cache, before) = (model.open_cache(), driver.free_bytes().unwrap());
        let batch = Batch::new(rows(0..length, Context::Extend(cache.id()), 0), Precisions::F32);
        model.forward(batch, &mut NoHooks, &mut |_, _| Ok(())).unwrap();
        before - driver.free_bytes().unwrap()
    });
    // The first batch also uploads the small weights.
    assert!(0 < held[1] && held[1] == held[2] && held[2] <= model.cache_bytes(40), "{held:?}");
}

fn small_device(bytes: usize) -> Target {
    let mut command = emulator(None);
    command.env("KENGINE_EMULATOR_BYTES", (FIXED_BYTES + bytes).to_string());
    Target::Emulator(command)
}

#[test]
fn experts_that_do_not_fit_are_streamed_once_for_a_batch() {
    for name in ["tiny", "gpt_oss-mxfp4", "qwen3_moe-int4-asymmetric", "qwen3_moe-fused-fp8", "gguf/mixtral.gguf"] {
        let checkpoint = open(name);
        let all: usize = checkpoint.tensors.iter().flat_map(|tensor| tensor.all().parts()).map(<[u8]>::len).sum();
        let ([resident, _], tied) =
            (models(Target::Emulator(emulator(None)), &checkpoint), checkpoint.identity().weights_bytes);
        let streaming = models(small_device(all.min(tied)), &checkpoint);
        let skipped = resident.traffic().bytes_to_device - streaming[0].traffic().bytes_to_device;
        let uploads = |model: &dyn Model| {
            traffic_by_layer(model, [3, 9], &mut NoHooks).iter().map(|traffic| traffic.bytes_to_device).sum::<usize>()
        };
        let streamed = uploads(&*streaming[0]) - uploads(&*resident);
        // A row of scales goes with both halves of a fused tensor if its block spans them.
        let shared_scales = if name.ends_with("fused-fp8") { skipped / 50 } else { 0 };
        assert!(0 < streamed && streamed <= skipped + shared_scales, "{name}: {streamed} of {skipped} bytes");
        assert_same_results(streaming.each_ref().map(|model| forward(&**model, 5, Precision::F32)), name);
        assert_same_results(streaming.map(|model| backward(&*model, [3, 2])), name);
    }
}

#[test]
fn a_device_that_is_too_small_is_told_what_the_model_needs() {
    let Checkpoint { tensors, architecture, .. } = open("tiny");
    let open = |bytes, batch_tokens| Gpu::new(small_device(bytes), &tensors, &architecture, batch_tokens, portable());
    let error = open(1000, 1).err().unwrap();
    assert!(error.to_string().contains("needs 1.1 GB there even with its experts streamed"), "{error}");
    assert_eq!(ErrorKind::of(&error), ErrorKind::OutOfMemory);
    assert!(open(10 << 20, 512).is_ok() && open(10 << 20, 8192).is_err());
}
