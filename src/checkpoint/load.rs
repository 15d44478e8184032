//! Loading into existing tensors: first every check, then the copies.

use candle_core::{Result, Tensor};

use super::error::file_error;
use super::load_options::{LoadOptions, LoadReport};
use super::matching::{self, Matched};
use super::source::Source;

impl Source {
    /// Fills `targets`, where a tied tensor stands once under each of its names. Only a failure of the disk or
    /// the device can come after the first write.
    pub fn load_into(&self, targets: &[(String, Tensor)], options: &LoadOptions) -> Result<LoadReport> {
        let Matched { pairs, mut report, complaint } = matching::pair_up(self, targets, options)?;
        if let Some(complaint) = complaint.filter(|_| options.strict) {
            return Err(file_error(&self.path, complaint));
        }
        for (entry, target) in pairs {
            entry.read_into(target)?;
        }
        report.metadata = self.user_metadata();
        Ok(report)
    }
}
