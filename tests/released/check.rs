//! What the other modules share: small tensors, comparisons and reference functions.

use std::f64::consts::TAU;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use candle_core::{DType, Device, Result, Tensor, Var};

pub const CPU: &Device = &Device::Cpu;

pub fn vector(values: &[f64]) -> Tensor {
    Tensor::new(values, CPU).unwrap()
}

pub fn matrix<const ROWS: usize, const COLUMNS: usize>(rows: [[f64; COLUMNS]; ROWS]) -> Tensor {
    Tensor::new(&rows, CPU).unwrap()
}

pub fn variable(tensor: Tensor) -> Tensor {
    Var::from_tensor(&tensor).unwrap().into_inner()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

pub fn names<T>(named: impl IntoIterator<Item = (String, T)>) -> Vec<String> {
    named.into_iter().map(|(name, _)| name).collect()
}

#[track_caller]
pub fn near(found: f64, expected: f64, tolerance: f64) {
    assert!((found - expected).abs() <= tolerance, "found {found}, expected {expected} within {tolerance}");
}

/// Compares all elements, as closely as the tensor's dtype allows.
#[track_caller]
pub fn close(tensor: &Tensor, expected: &[f64]) {
    let tolerance = if tensor.dtype() == DType::F64 { 1e-10 } else { 1e-5 };
    let found = values(tensor);
    let agrees = |(found, expected): (&f64, &f64)| (found - expected).abs() <= tolerance * expected.abs().max(1.0);
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(agrees), "{found:?} is not {expected:?}");
}

pub fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `Φ(x) = 1/2 + φ(x) · (x + x³/3 + x⁵/(3·5) + …)`, since the standard library has no `erf`.
pub fn normal_cdf(x: f64) -> f64 {
    let (mut term, mut sum) = (x, x);
    for n in 1..200 {
        term *= x * x / f64::from(2 * n + 1);
        sum += term;
    }
    0.5 + sum * (-0.5 * x * x).exp() / TAU.sqrt()
}

/// Compiles only for a type that can be printed and shared between threads.
pub fn shareable<T: Debug + Send + Sync + 'static>(_: &T) {}

/// Compiles only for a `Copy` type.
pub fn copyable<T: Copy>(_: &T) {}

/// Checks the traits of plain data.
#[track_caller]
pub fn plain_data<T: Clone + Debug + PartialEq + Send + Sync + 'static>(value: &T) {
    assert_eq!(&value.clone(), value);
}

/// Checks that some JSON reads as a value, and that the value survives being written. Writing may add new keys.
macro_rules! reads_as {
    ($json:tt, $value:expr) => {{
        let value = $value;
        let read = |text: String| serde_json::from_str(&text).unwrap();
        assert_eq!(Some(&value), Some(&read(serde_json::json!($json).to_string())));
        assert_eq!(value, read(serde_json::to_string(&value).unwrap()));
        $crate::check::plain_data(&value);
    }};
}
pub(crate) use reads_as;

/// A folder of this process's own, which goes away even after a failed check.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new() -> Result<Self> {
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = std::env::temp_dir().join(format!("candle-layers-released-{}-{time}", std::process::id()));
        std::fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
