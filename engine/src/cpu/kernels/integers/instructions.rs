//! Chooses the instructions for integer products, and compiles the kernels for each.

use super::{Product, matmul};
#[cfg(target_arch = "aarch64")]
use crate::cpu::kernels::neon;
use crate::cpu::kernels::{InstructionSet, portable};
#[cfg(target_arch = "x86_64")]
use crate::cpu::kernels::{avx2, avx512};

/// The instructions that multiply bytes.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu::kernels) enum ByteInstructions {
    #[cfg(target_arch = "x86_64")]
    Vnni(avx512::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::NeonDot),
    Portable,
}

impl ByteInstructions {
    pub fn best_for(set: InstructionSet) -> Self {
        let found = match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(simd) => Some(avx512::Avx512Vnni::detect().map_or(Self::Avx2(simd.0), Self::Vnni)),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(simd) => Some(Self::Avx2(simd)),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(_) => neon::NeonDot::detect().map(Self::Neon),
            InstructionSet::Portable(_) => None,
        };
        found.unwrap_or(Self::Portable)
    }

    pub fn matmul(self, product: &Product, outputs: &mut [&mut [f32]]) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni(dot: avx512::Avx512Vnni, product: &Product, outputs: &mut [&mut [f32]]) {
            matmul(dot.0, dot, product, outputs);
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2(simd: avx2::Avx2, product: &Product, outputs: &mut [&mut [f32]]) {
            matmul(simd, simd, product, outputs);
        }
        #[cfg(target_arch = "aarch64")]
        #[target_feature(enable = "dotprod")]
        fn with_neon(dot: neon::NeonDot, product: &Product, outputs: &mut [&mut [f32]]) {
            matmul(neon::Neon, dot, product, outputs);
        }
        match self {
            // SAFETY: only `detect` makes `dot`, after it has found these features.
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(dot) => unsafe { with_vnni(dot, product, outputs) },
            // SAFETY: only `detect` makes `simd`, after it has found these features.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => unsafe { with_avx2(simd, product, outputs) },
            // SAFETY: only `detect` makes `dot`, after it has found this feature.
            #[cfg(target_arch = "aarch64")]
            Self::Neon(dot) => unsafe { with_neon(dot, product, outputs) },
            Self::Portable => matmul(portable::Portable, portable::Portable, product, outputs),
        }
    }
}
