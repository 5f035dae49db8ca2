//! The marker for layers that stay in f32.

use burn::module::{Content, Module, ModuleDisplay, ModuleDisplayDefault};

/// It holds no tensor.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeepF32;

impl Module for KeepF32 {
    burn::empty!(module);
}

impl ModuleDisplayDefault for KeepF32 {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&"KeepF32").optional()
    }
}

impl ModuleDisplay for KeepF32 {}
