//! Moves a bucket from one device to another.

use burn::tensor::{Device, ExecutionError, Tensor};

use super::ordered;
use super::tensor::read_floats;

pub fn transfer(tensor: Tensor<1>, to: &Device) -> Result<Tensor<1>, ExecutionError> {
    if tensor.device() == *to {
        return Ok(tensor);
    }
    let [elements] = tensor.dims();
    log::trace!("moving {} bytes", elements * tensor.dtype().size());
    // Burn's target waits without limit for a source that has died, and between two servers it needs
    // each to reach the other. A read gives an error instead, and works through tunnels.
    #[cfg(feature = "serve")]
    {
        use super::host::{Host, as_remote};
        use super::tensor::read_error;

        let from = tensor.device();
        if as_remote(&from).is_some() || as_remote(to).is_some() {
            let [ours, theirs] = [&from, to].map(|it| Host::of(it, |host| host.url.clone()));
            if ours.is_none() || ours != theirs {
                let dtype = tensor.dtype();
                let data = tensor.try_into_data();
                let data = data.map_err(|error| read_error(&from, error))?;
                return Ok(Tensor::from_data(data, (to, dtype)));
            }
            from.sync().map_err(|error| read_error(&from, error))?;
        }
    }
    // CubeCL refuses to send what a failed kernel was to write, and the receiver then waits for ever.
    if ordered::races(&tensor.device(), to) {
        read_floats(tensor.clone().slice(0..1))?;
    }
    Ok(ordered::to_device(tensor, to))
}
