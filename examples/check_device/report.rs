//! What each stage found, and the report that sums it up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use anyhow::{Result, anyhow};
use candle_core::Device;

/// The report stays short enough to paste.
const MOST_FAILURES_SHOWN: usize = 8;
const MOST_CHARACTERS_SHOWN: usize = 400;

pub struct Findings {
    stage: &'static str,
    summary: String,
    failures: Vec<String>,
}

impl Findings {
    pub fn begin(stage: &'static str) -> Self {
        println!("== {stage}");
        Self { stage, summary: String::new(), failures: Vec::new() }
    }

    /// The result of `work`. An error or a panic is printed whole and noted, and the stage goes on.
    pub fn attempt<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(anyhow!("a panic: {}", message.unwrap_or_default()))
        });
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                let cause = format!("{error:#}");
                let failure = if cause.starts_with(name) { cause } else { format!("{name}: {cause}") };
                println!("FAILED {failure}");
                self.failures.push(failure);
                None
            }
        }
    }

    pub fn end(self, summary: String) -> Self {
        println!("{summary}\n");
        Self { summary, ..self }
    }

    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }
}

pub fn print(device: &Device, stages: &[Findings]) {
    println!("== report\n```");
    println!("candle-layers {} on {}", env!("CARGO_PKG_VERSION"), system());
    println!("device: {}", describe(device));
    for Findings { stage, summary, failures } in stages {
        println!("{stage}: {summary}");
        for failure in failures.iter().take(MOST_FAILURES_SHOWN) {
            let one_line = failure.split_whitespace().collect::<Vec<_>>().join(" ");
            println!("  FAILED {one_line:.MOST_CHARACTERS_SHOWN$}");
        }
        if failures.len() > MOST_FAILURES_SHOWN {
            println!("  and {} more", failures.len() - MOST_FAILURES_SHOWN);
        }
    }
    println!("{}\n```", if stages.iter().all(Findings::passed) { "nothing failed" } else { "something failed" });
}

fn system() -> String {
    let uname = Command::new("uname").arg("-srm").output();
    uname.map_or(std::env::consts::OS.into(), |output| String::from_utf8_lossy(&output.stdout).trim().into())
}

fn describe(device: &Device) -> String {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => {
            let context = device.cuda_stream().context().clone();
            let (major, minor) = context.compute_capability().unwrap_or_default();
            format!("{}, sm_{major}{minor}", context.name().unwrap_or_default())
        }
        #[cfg(feature = "metal")]
        Device::Metal(device) => objc2_metal::MTLDevice::name(device.metal_device().as_ref()).to_string(),
        Device::Cpu => "the CPU, which is compared with itself; for a GPU, use `--features metal` or `cuda`".into(),
        _ => format!("{:?}", device.location()),
    }
}
