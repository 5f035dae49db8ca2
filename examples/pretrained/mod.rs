//! What the trainers of pretrained language models share: flags, a model's folder, its tokenizer and the text.

mod family;
mod folder;
mod reference;
mod task;
mod weights;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};
use burn_amp::{DeviceSet, Precision};
use serde_json::Value;

pub use family::{Extent, Family, expect_ranges, expect_settings};

use super::common::{self, Flags, Hardware, Mode};
use folder::Folder;
use task::NextToken;

#[derive(clap::Args)]
pub struct Shared {
    #[command(flatten)]
    flags: Flags,

    /// A folder with config.json, tokenizer.json and the weights as safetensors. Without it, the default model is downloaded
    /// from Hugging Face
    #[arg(long, value_name = "DIR", alias = "weights")]
    model: Option<PathBuf>,

    /// Where the fine-tuned model goes. It must hold no other, unless the run resumes
    #[arg(long, value_name = "DIR", required = false)]
    output: PathBuf,

    /// Tokens in a sample
    #[arg(long, value_name = "N", default_value = "64")]
    context: NonZeroUsize,

    /// In place of the model's own
    #[arg(long, value_name = "SHARE", value_parser = common::fraction)]
    pub dropout: Option<f64>,
}

impl Shared {
    /// Fine-tunes the model that the flags name, or else the `default` one with its optional files. `family` reads its `config.json`.
    pub fn train<F: Family>(
        self,
        default: (&str, &[&str]),
        family: impl FnOnce(&Value) -> Result<F>,
    ) -> Result<()> {
        let (flags, context) = (&self.flags, self.context.get());
        let hardware = Hardware::open(flags)?;
        let download = || hardware.first_rank_first(|| folder::download(default));
        let folder = Folder::open(self.model.map_or_else(download, Ok)?, family)?;
        check_room(&folder.family.extent(), &hardware.world.device())?;
        if hardware.rank() == 0 {
            folder.check_output(&self.output, folder::receipt(flags).as_deref())?;
        }
        let task = NextToken::new(folder, self.output, context, flags)?;

        let (folder, device) = (&task.folder, hardware.first());
        if hardware.rank() == 0 {
            reference::check(folder)?;
        }
        // Frozen weights that come in half are never widened before the run ends.
        let stays = |dtype: DType| {
            let is_supported = Precision::supported_by(&device)
                .iter()
                .any(|it| it.dtype() == dtype);
            is_supported && folder.family.has_adapters() && flags.mode == Mode::Master
        };
        let net = folder.load(context, &device, stays)?;
        common::train(
            folder.family.adapted(net, flags.seed),
            &task,
            &hardware,
            flags,
        )
    }
}

/// Burn would panic at the first use of the table.
fn check_room(extent: &Extent, device: &Device) -> Result<()> {
    let DispatchDevice::Cube(cube) = device.as_dispatch() else {
        return Ok(());
    };
    let (needed, most) = (
        (extent.vocabulary * extent.width * size_of::<f32>()) as u64,
        cube.client().properties().memory.max_page_size,
    );
    ensure!(
        needed <= most,
        "the table of tokens takes {} MiB in f32, and {} cannot bind a tensor of more than {} MiB. Use --backend cpu, or a real GPU",
        needed >> 20,
        DeviceSet::name_of(device),
        most >> 20
    );
    Ok(())
}
