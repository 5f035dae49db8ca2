//! Labelled grey images in memory, and the built-in set.

use burn::tensor::{Device, Int, Tensor, TensorData};

pub struct Data {
    pub train: Images,
    pub test: Images,
}

pub struct Images {
    /// Height and width.
    pub size: [usize; 2],
    pub pixels: Vec<u8>,
    pub labels: Vec<u8>,
}

impl Data {
    /// The UCI "Optical Recognition of Handwritten Digits" set, as the `smartcore` crate ships it:
    /// 1,797 images of 8 by 8 pixels. Every fifth is held out.
    pub fn digits() -> Self {
        let set = smartcore::dataset::digits::load_dataset();
        let part = |held_out: bool| {
            let samples = set
                .data
                .chunks(set.num_features)
                .zip(&set.target)
                .enumerate();
            let samples = samples.filter(|(at, _)| (at % 5 == 4) == held_out);
            let (images, labels): (Vec<_>, Vec<_>) = samples
                .map(|(_, (image, label))| (image, *label as u8))
                .unzip();
            let pixels = images.concat().into_iter();
            Images {
                size: [8, 8],
                pixels: pixels.map(|ink| (ink / 16.0 * 255.0) as u8).collect(),
                labels,
            }
        };
        Self {
            train: part(false),
            test: part(true),
        }
    }

    pub fn classes(&self) -> usize {
        let labels = self.train.labels.iter().chain(&self.test.labels);
        labels.max().map_or(0, |label| usize::from(*label)) + 1
    }
}

impl Images {
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Images of shape `[batch, 1, height, width]` with values from -1 to 1, and their labels.
    pub fn batch(&self, indices: &[usize], device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
        let [height, width] = self.size;
        let area = height * width;
        let pixels = indices
            .iter()
            .flat_map(|at| &self.pixels[at * area..][..area]);
        let pixels = pixels
            .map(|pixel| f32::from(*pixel) / 127.5 - 1.0)
            .collect();
        let labels = indices
            .iter()
            .map(|at| i32::from(self.labels[*at]))
            .collect();
        (
            Tensor::from_data(
                TensorData::new(pixels, [indices.len(), 1, height, width]),
                device,
            ),
            Tensor::from_data(TensorData::new(labels, [indices.len()]), device),
        )
    }
}
