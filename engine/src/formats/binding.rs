//! Matches a checkpoint's tensors to those that a family needs, each with the scales that belong to it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;

use super::fp8::Blocks;
use super::names::{PACKED_SUFFIX, is_activation_scale};
use super::nibbles::{CODES_IN_WORD, NVFP4_GROUP, NibbleKind, NibbleLayout};
use super::scheme::Strategies;
use super::tensor::{Format, MappedTensor};
use super::{Encoding, Scheme, Shards, Stored, WeightRows, mxfp4};
use crate::inventory::{Inventory, TensorSpec};

impl Shards {
    /// Finds the tensor for each spec. A tensor that no spec asks for is an error too, since it means that the
    /// checkpoint computes something that we would leave out.
    pub fn bind(&self, inventory: &Inventory, scheme: &Scheme) -> Result<Vec<MappedTensor>> {
        let mut binder = Binder { shards: self, scheme, used: BTreeSet::new() };
        let bound = inventory.specs.iter().map(|spec| binder.bind(spec)).collect::<Result<_>>()?;
        let is_ignored =
            |name: &str| inventory.skips(name) || (scheme.has_activation_scales() && is_activation_scale(name));
        let mut unused = self.tensors.iter().filter(|(name, _)| !binder.used.contains(name) && !is_ignored(name));
        if let Some((name, stored)) = unused.next() {
            bail!(
                "tensor {name} in {} is unused by the model that {} describes ({} unused in all)",
                stored.file,
                self.described_by,
                1 + unused.count()
            );
        }
        Ok(bound)
    }

    /// Finds a tensor by the first of its `names` that the checkpoint has, packed or not.
    pub fn find(&self, names: &[String]) -> Result<(&String, &Stored)> {
        let named = |name: &String| self.tensors.get_key_value(name);
        let found = names.iter().find_map(|name| named(name).or_else(|| named(&format!("{name}{PACKED_SUFFIX}"))));
        found.with_context(|| format!("tensor {} is missing", names[0]))
    }
}

struct Binder<'a> {
    shards: &'a Shards,
    scheme: &'a Scheme,
    used: BTreeSet<&'a String>,
}

/// A stored tensor with its name.
#[derive(Clone, Copy)]
struct Named<'a>(&'a str, &'a Stored);

impl Named<'_> {
    fn encoding(self) -> Result<Encoding> {
        let Self(name, Stored { file, dtype, .. }) = self;
        match dtype {
            Dtype::BF16 => Ok(Encoding::Bf16),
            Dtype::F16 => Ok(Encoding::F16),
            Dtype::F32 => Ok(Encoding::F32),
            _ => bail!(
                "tensor {name} in {file} is {dtype:?}, but it is read as BF16, F16 or F32 unless the config says how \
                 it is quantised"
            ),
        }
    }

    fn expect(self, expected_type: Dtype, expected: &[usize]) -> Result<()> {
        let Self(name, Stored { file, dtype, shape, .. }) = self;
        ensure!(
            (*dtype, &shape[..]) == (expected_type, expected),
            "tensor {name} in {file} is {dtype:?} {shape:?}, but config.json implies {expected_type:?} {expected:?}"
        );
        Ok(())
    }

    fn scalar(self) -> Result<f32> {
        let (Self(name, stored), encoding, mut value) = (self, self.encoding()?, [0.0]);
        let rows = WeightRows { bytes: stored.values(), encoding, width: 1 };
        ensure!(
            rows.count() == 1,
            "tensor {name} in {} has the shape {:?}, but must be one number",
            stored.file,
            stored.shape
        );
        encoding.widen(rows.bytes, &mut value);
        ensure!(value[0].is_finite(), "tensor {name} in {} is {}, but must be finite", stored.file, value[0]);
        Ok(value[0])
    }
}

impl<'a> Binder<'a> {
    fn take(&mut self, names: &[String]) -> Result<Named<'a>> {
        let (name, stored) = self.shards.find(names)?;
        self.used.insert(name);
        Ok(Named(name, stored))
    }

    /// Takes the tensor whose name is that of `weights` with `suffix`.
    fn companion(&mut self, weights: Named, suffix: &str) -> Result<Named<'a>> {
        self.take(&[format!("{}{suffix}", weights.0.trim_end_matches(PACKED_SUFFIX))])
    }

    fn bind(&mut self, spec: &TensorSpec) -> Result<MappedTensor> {
        let weights @ Named(name, stored) = self.take(&spec.names)?;
        let (&width, rows) = spec.shape.split_last().context("a weight has no shape")?;
        let is_packed = name.ends_with(PACKED_SUFFIX);
        let format = match (self.scheme, stored.dtype) {
            _ if name.ends_with(mxfp4::CODES_SUFFIX) => self.mxfp4(weights, rows, width)?,
            (Scheme::CompressedTensors(strategies), Dtype::I32) if is_packed => {
                self.int4(weights, rows, width, strategies)?
            }
            (Scheme::CompressedTensors(_), Dtype::U8) if is_packed => {
                let divisor = self.companion(weights, "_global_scale")?.scalar()?;
                self.nvfp4(weights, rows, width, NibbleKind::Nvfp4 { multiplier: 1.0, divisor })?
            }
            (Scheme::ModelOptimizer, Dtype::U8) => {
                let multiplier = self.companion(weights, "_scale_2")?.scalar()?;
                self.nvfp4(weights, rows, width, NibbleKind::Nvfp4 { multiplier, divisor: 1.0 })?
            }
            _ => self.unpacked(weights, &spec.shape)?,
        };
        Ok(MappedTensor { name: name.to_owned(), span: stored.span.clone(), format, width })
    }

    /// Binds a tensor that is stored in its own shape.
    fn unpacked(&mut self, weights: Named, expected: &[usize]) -> Result<Format> {
        let Named(name, Stored { file, shape, dtype, quantisation, .. }) = weights;
        if quantisation.is_none() && *dtype != Dtype::F8_E4M3 {
            weights.encoding()?;
        }
        // GGUF leaves out leading dimensions of 1.
        ensure!(
            expected
                .strip_suffix(&shape[..])
                .is_some_and(|rest| !shape.is_empty() && rest.iter().all(|&size| size == 1)),
            "tensor {name} in {file} has the shape {shape:?}, but {} implies {expected:?}",
            self.shards.described_by
        );
        match (self.scheme, &shape[..]) {
            (
                Scheme::BlockFp8(_) | Scheme::CompressedTensors(_) | Scheme::ModelOptimizer,
                &[ref stack @ .., rows, columns],
            ) if *dtype == Dtype::F8_E4M3 => self.fp8(weights, stack, [rows, columns]),
            _ => quantisation.map_or_else(|| weights.encoding().map(Format::Plain), |kind| Ok(Format::Blocks(kind))),
        }
    }

    fn fp8(&mut self, weights: Named, stack: &[usize], matrix @ [rows, columns]: [usize; 2]) -> Result<Format> {
        // Despite the name `weight_scale_inv`, the codes are multiplied by those scales too.
        let (suffix, setting, candidates) = match self.scheme {
            Scheme::BlockFp8(block) => ("_scale_inv", "weight_block_size", vec![*block]),
            Scheme::CompressedTensors(Strategies { fp8_block, has_fp8_by_tensor, .. }) => {
                let setting = if fp8_block.is_some() { "block_structure" } else { "a scale for each channel" };
                let blocks = [*fp8_block, Some([1, columns]), has_fp8_by_tensor.then_some(matrix)];
                ("_scale", setting, blocks.into_iter().flatten().collect())
            }
            _ => ("_scale", "a scale for each channel", vec![[1, columns], matrix]),
        };
        let scales @ Named(name, Stored { file, shape, span, .. }) = self.companion(weights, suffix)?;
        let grid = |block: [usize; 2]| [stack, &[rows.div_ceil(block[0]), columns.div_ceil(block[1])]].concat();
        // A dimension of 1 may be left out, or be added to a matrix's only scale.
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let fits = |block: &&[usize; 2]| {
            *shape == grid(**block)
                || (block[1] >= columns
                    && shape.len() != stack.len() + 2
                    && squeezed(shape) == squeezed(&grid(**block)))
        };
        let block = candidates.iter().find(fits).with_context(|| {
            format!("tensor {name} in {file} has the shape {shape:?}, but {setting} implies {:?}", grid(candidates[0]))
        })?;
        let blocks = Blocks { matrix_rows: rows, size: [block[0].min(rows), block[1].min(columns)] };
        Ok(Format::Fp8 { blocks, scales: span.clone(), scale_encoding: scales.encoding()? })
    }

    fn mxfp4(&mut self, codes: Named, rows: &[usize], width: usize) -> Result<Format> {
        let scales = self.take(&[codes.0.replace(mxfp4::CODES_SUFFIX, mxfp4::SCALES_SUFFIX)])?;
        ensure!(
            width.is_multiple_of(mxfp4::RUN),
            "tensor {} is MXFP4, but config.json implies rows of {width}",
            codes.0
        );
        codes.expect(Dtype::U8, &[rows, &[width / mxfp4::RUN, mxfp4::RUN / 2]].concat())?;
        scales.expect(Dtype::U8, &[rows, &[width / mxfp4::RUN]].concat())?;
        Ok(Format::Mxfp4 { scales: scales.1.span.clone() })
    }

    fn nvfp4(&mut self, codes: Named, rows: &[usize], width: usize, kind: NibbleKind) -> Result<Format> {
        let scales = self.companion(codes, "_scale")?;
        ensure!(
            width.is_multiple_of(NVFP4_GROUP),
            "tensor {} is NVFP4, but config.json implies rows of {width}",
            codes.0
        );
        codes.expect(Dtype::U8, &[rows, &[width / 2]].concat())?;
        scales.expect(Dtype::F8_E4M3, &[rows, &[width / NVFP4_GROUP]].concat())?;
        let layout = NibbleLayout { kind, group: NVFP4_GROUP, row_bytes: width / 2 };
        Ok(Format::Nibbles { layout, scales: scales.1.span.clone(), zero_points: None })
    }

    fn int4(&mut self, codes: Named, rows: &[usize], width: usize, strategies: &Strategies) -> Result<Format> {
        let (scales, words) = (self.companion(codes, "_scale")?, width.div_ceil(CODES_IN_WORD));
        codes.expect(Dtype::I32, &[rows, &[words]].concat())?;
        let mut sizes = strategies.int4_group_sizes.iter().copied().chain([width]);
        let fitting = sizes.find(|&size| scales.1.shape.last() == Some(&width.div_ceil(size)));
        let group = fitting.or(strategies.int4_group_sizes.first().copied()).unwrap_or(width).min(width);
        scales.expect(scales.1.dtype, &[rows, &[width.div_ceil(group)]].concat())?;
        // This tensor only repeats the shape that the config implies.
        self.companion(codes, "_shape").ok();

        let zero_points = match self.companion(codes, "_zero_point") {
            Err(_) if !strategies.needs_zero_points => None,
            points => {
                let (points, packed_rows) = (points?, rows.iter().product::<usize>().div_ceil(CODES_IN_WORD));
                points.expect(Dtype::I32, &[packed_rows, width.div_ceil(group)])?;
                Some(points.1.span.clone())
            }
        };
        let layout =
            NibbleLayout { kind: NibbleKind::Int4(scales.encoding()?), group, row_bytes: words * size_of::<i32>() };
        Ok(Format::Nibbles { layout, scales: scales.1.span.clone(), zero_points })
    }
}
