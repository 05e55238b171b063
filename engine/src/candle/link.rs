//! All copies of kengine's own tensors between the host and the device go through [`Link`], so that tests can count
//! them. The count leaves out the small uploads that candle makes for the shapes of its operations.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Shape, Tensor};

use crate::Matrix;
use crate::backend::Transfers;
use crate::formats::blocks::{BlockRows, Quantisation};
use crate::formats::{Encoding, WeightRows};

pub(super) struct Link {
    device: Device,
    to_device: AtomicUsize,
    to_host: AtomicUsize,
}

impl Link {
    pub fn new(device: Device) -> Self {
        Self { device, to_device: 0.into(), to_host: 0.into() }
    }

    pub fn transfers(&self) -> Transfers {
        Transfers { to_device: self.to_device.load(Relaxed), to_host: self.to_host.load(Relaxed) }
    }

    /// Uploads float weights in their stored type, without widening them.
    pub fn upload_weights(&self, weights: WeightRows) -> Result<Tensor> {
        self.to_device.fetch_add(1, Relaxed);
        let dtype = match weights.encoding {
            Encoding::Bf16 => DType::BF16,
            Encoding::F16 => DType::F16,
            Encoding::F32 => DType::F32,
        };
        Ok(Tensor::from_raw_buffer(weights.bytes, dtype, &[weights.count(), weights.width], &self.device)?)
    }

    pub fn upload_blocks(&self, rows: BlockRows) -> Result<QTensor> {
        self.to_device.fetch_add(1, Relaxed);
        let dtype = match rows.quantisation {
            Quantisation::Q4_0 => GgmlDType::Q4_0,
            Quantisation::Q4_1 => GgmlDType::Q4_1,
            Quantisation::Q5_0 => GgmlDType::Q5_0,
            Quantisation::Q5_1 => GgmlDType::Q5_1,
            Quantisation::Q8_0 => GgmlDType::Q8_0,
            Quantisation::Q4_K => GgmlDType::Q4K,
            Quantisation::Q5_K => GgmlDType::Q5K,
            Quantisation::Q6_K => GgmlDType::Q6K,
        };
        Ok(qtensor_from_ggml(dtype, rows.bytes, vec![rows.bytes.len() / rows.row_bytes(), rows.width], &self.device)?)
    }

    pub fn upload<T: candle_core::WithDType>(&self, values: &[T], shape: impl Into<Shape>) -> Result<Tensor> {
        self.to_device.fetch_add(1, Relaxed);
        Ok(Tensor::from_slice(values, shape.into(), &self.device)?)
    }

    pub fn download(&self, tensor: &Tensor) -> Result<Matrix> {
        self.to_host.fetch_add(1, Relaxed);
        let (_, width) = tensor.dims2()?;
        // For a view, candle would download the whole underlying storage, so the view is copied first.
        let values = tensor.force_contiguous()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        Ok(Matrix::from_rows(width, values.chunks_exact(width)))
    }

    /// Waits for the queued work. candle queues CUDA work on the calling thread's own stream, and the next batch may
    /// run on another thread.
    pub fn wait(&self) -> Result<()> {
        Ok(self.device.synchronize()?)
    }
}
