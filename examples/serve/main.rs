//! Hosts this machine's devices for trainers on other machines.

#[path = "../common/backend.rs"]
mod backend;
#[path = "../common/program.rs"]
mod program;

use std::ffi::OsString;
use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn_amp::{BackendChoice, DeviceSet, Precision, Server};

/// Hosts this machine's devices for the trainers' --remote, with the fused kernels of both crates.
/// Clients must have the token in BURN_AMP_TOKEN, if it is set.
#[derive(clap::Parser)]
#[command(name = "serve")]
struct Args {
    /// As for the trainers
    #[arg(long, default_value = "auto", value_parser = backend::parser())]
    backend: BackendChoice,

    /// Hosts only this many devices
    #[arg(long, value_name = "N")]
    devices: Option<usize>,

    /// Picks a precision for each operation, for the trainers' --mode autocast
    #[arg(long, value_name = "PRECISION", value_parser = backend::precision())]
    autocast: Option<Precision>,

    /// Any address but loopback needs a token. Port 0 takes a free one
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

pub fn run(args: Vec<OsString>) -> ExitCode {
    program::run(args, serve)
}

fn serve(args: Args) -> Result<()> {
    let token = std::env::var_os("BURN_AMP_TOKEN").map(OsString::into_string);
    ensure!(
        !matches!(token, Some(Err(_))),
        "BURN_AMP_TOKEN is not UTF-8"
    );
    ensure!(
        token.is_some() || args.listen.ip().is_loopback(),
        "{} is open to other machines, so set a token in BURN_AMP_TOKEN",
        args.listen
    );
    let found = DeviceSet::find(args.backend)?;
    let devices = found.take(args.devices.unwrap_or(found.count()))?;
    let names: Vec<_> = devices.iter().map(DeviceSet::name_of).collect();

    let mut server = Server::new(devices).with_ops(burn_safe_norm::remote::ops());
    if let Some(precision) = args.autocast {
        server = server.with_autocast(precision);
    }
    if let Some(Ok(token)) = token {
        server = server.with_token(token);
    }
    let address = server.listen(args.listen)?;
    program::say(format_args!(
        "serving {} with backend {}",
        names.join(", "),
        found.backend()
    ));
    writeln!(std::io::stdout(), "ws://{address}")?;
    loop {
        std::thread::park();
    }
}
