//! What the wrappers around this crate's layers share.

/// Gives `$name`, whose field `layer` is a `$ours`, that layer's place in the tree.
macro_rules! wraps {
    ($name:ident, $ours:ty) => {
        impl $crate::tree::Layer for $name {
            fn wrapped(&self) -> Option<&dyn $crate::tree::Layer> {
                Some(&self.layer)
            }

            fn wrapped_mut(&mut self) -> Option<&mut dyn $crate::tree::Layer> {
                Some(&mut self.layer)
            }
        }

        impl From<$name> for $ours {
            fn from(wrapper: $name) -> Self {
                wrapper.layer
            }
        }
    };
}
pub(super) use wraps;
