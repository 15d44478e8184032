//! The choice of instruction set. Only this file and `registers.rs` name `pulp`.
//!
//! Everything between [`InstructionSet::run`] and an intrinsic must be `#[inline(always)]`: a function left
//! out of line is compiled without the instruction set, unless it turns that on again. `build.rs` says why an
//! unoptimised build is spared.

use std::sync::LazyLock;

use super::registers::Floats;
use super::vector::{F32Vector, Vectorised};

#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable,
}

impl InstructionSet {
    /// Those that this machine has, by name, the best first.
    pub fn available() -> Vec<(&'static str, Self)> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            ("avx512", pulp::x86::V4::try_new().map(Self::Avx512)),
            #[cfg(target_arch = "x86_64")]
            ("avx2", Avx2::try_new().map(Self::Avx2)),
            #[cfg(target_arch = "aarch64")]
            ("neon", pulp::aarch64::Neon::try_new().map(Self::Neon)),
            ("portable", Some(Self::Portable)),
        ];
        sets.into_iter().filter_map(|(name, set)| Some((name, set?))).collect()
    }

    /// The best one, or the one that `CANDLE_LAYERS_SIMD` names.
    #[inline]
    pub fn current() -> candle_core::Result<Self> {
        static CHOSEN: LazyLock<Result<InstructionSet, String>> = LazyLock::new(|| {
            let sets = InstructionSet::available();
            let wanted = std::env::var("CANDLE_LAYERS_SIMD").unwrap_or_default();
            let found = sets.iter().find(|(name, _)| wanted.is_empty() || wanted.eq_ignore_ascii_case(name));
            found.map(|(_, set)| *set).ok_or_else(|| {
                let names: Vec<_> = sets.iter().map(|(name, _)| *name).collect();
                format!("CANDLE_LAYERS_SIMD is {wanted:?}, but this machine has only {}", names.join(", "))
            })
        });
        #[cfg(feature = "testing")]
        if let Some(set) = FORCED.get() {
            return Ok(set);
        }
        CHOSEN.as_ref().copied().map_err(|cause| candle_core::Error::Msg(cause.clone()))
    }

    /// The f32 lanes in a vector, which is two registers.
    pub fn lanes(self) -> usize {
        struct Lanes<'a>(&'a mut usize);

        impl Vectorised for Lanes<'_> {
            #[inline(always)]
            fn run<V: F32Vector>(self) {
                *self.0 = V::LANES;
            }
        }

        let mut lanes = 0;
        self.run(Lanes(&mut lanes));
        lanes
    }

    /// The most columns that the microkernel keeps in registers.
    pub fn strip_width(self) -> usize {
        self.lanes() * self.registers() / 16
    }

    fn registers(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => 32,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => 32,
            _ => 16,
        }
    }

    /// Whether it has vector registers. Without, a loop that only saves conversions or shuffles gains nothing.
    pub fn is_simd(self) -> bool {
        !matches!(self, Self::Portable)
    }

    /// Runs `code` with this set's vectors.
    #[cfg_attr(optimised, inline(always))]
    pub fn run(self, code: impl Vectorised) {
        if self.is_simd() { self.run_simd(code) } else { code.run::<Floats<pulp::Scalar>>() }
    }

    /// [`run`](Self::run), for code that has no portable form. The set must be [SIMD](Self::is_simd).
    #[cfg_attr(optimised, inline(always))]
    pub fn run_simd(self, code: impl Vectorised) {
        // SAFETY: each variant holds proof that the CPU has the features of its function.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Avx512(_) => avx512::run(code),
                #[cfg(target_arch = "x86_64")]
                Self::Avx2(_) => avx2::run(code),
                #[cfg(target_arch = "aarch64")]
                Self::Neon(_) => neon::run(code),
                Self::Portable => unreachable!("this code needs SIMD"),
            }
        }
    }

    /// Runs `test` with this set for the launches that this thread makes.
    #[cfg(feature = "testing")]
    pub fn force<T>(self, test: impl FnOnce() -> T) -> T {
        crate::tensor::with_value(&FORCED, Some(self), test).0
    }
}

/// Proof that the CPU has all of x86-64-v3. pulp's leaves out F16C.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    fn try_new() -> Option<Self> {
        (pulp::x86::V3::is_available() && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }
}

// pulp's `vectorize` would do for these, but it makes several functions of each kernel, which slows the build. Each has
// a module of its own because rustc compiles a module's functions on one core, and these hold every kernel.
#[cfg(target_arch = "x86_64")]
mod avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    pub fn run(code: impl crate::backend::cpu::vector::Vectorised) {
        code.run::<crate::backend::cpu::registers::Floats<pulp::x86::V4>>();
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    #[target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt")]
    pub fn run(code: impl crate::backend::cpu::vector::Vectorised) {
        code.run::<crate::backend::cpu::registers::Floats<pulp::x86::V3>>();
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    #[target_feature(enable = "neon")]
    pub fn run(code: impl crate::backend::cpu::vector::Vectorised) {
        code.run::<crate::backend::cpu::registers::Floats<pulp::aarch64::Neon>>();
    }
}

#[cfg(feature = "testing")]
thread_local!(static FORCED: std::cell::Cell<Option<InstructionSet>> = const { std::cell::Cell::new(None) });
