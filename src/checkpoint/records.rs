//! The crate's own records in a file's metadata.

/// Metadata keys that start with this are the crate's own records.
pub const RESERVED: &str = "candle_layers.";
pub const VERSION_KEY: &str = "candle_layers.version";
/// The version of all those records.
pub const FORMAT_VERSION: &str = "1";
