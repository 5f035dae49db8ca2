//! Hosting devices, and reaching them.

use std::net::{SocketAddr, TcpListener};

use burn::backend::{Flex, FlexDevice};
use burn::remote::RemoteHost;
use burn::server::WebSocketTransport;
use burn::tensor::{Device, Tensor};
use burn_amp::*;
use burn_remote::server::BackendServer;

use super::counts::launches;
use super::harness::alone;
use super::norm::{column, layer, statistics};
use super::support::*;

fn any_port() -> SocketAddr {
    "127.0.0.1:0".parse().unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, DeviceError>, reason: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(reason), "{message}");
}

#[test]
fn amp_can_be_asked_of_several_devices_and_more_than_once() {
    let [f16, again, bf16] =
        [Precision::F16, Precision::F16, Precision::Bf16].map(|it| cpu().amp(it).unwrap());
    let on_gpu = gpu().inner().amp(Precision::F16).unwrap();
    assert!(f16 == again && f16 != bf16 && f16.is_autodiff() && !on_gpu.is_autodiff());
    assert_eq!(
        [&cpu(), &bf16].map(Autocast::autocast),
        [None, Some(Precision::Bf16)]
    );
    assert_eq!(DeviceSet::name_of(&on_gpu), DeviceSet::name_of(&gpu()));
    assert_eq!(
        values(vector(&[1.5], &bf16).inner().to_device(&on_gpu)),
        [1.5]
    );
    assert_refused(f16.amp(Precision::F16), "served already");
}

#[test]
fn on_wgpu_a_precision_that_the_device_lacks_is_refused() {
    assert_refused(gpu().amp(Precision::Bf16), "has no bf16");
}

#[test]
#[cfg(target_os = "linux")]
fn hosting_installs_no_logger_and_no_signal_handler() {
    alone(&[], || {
        // The bits of SIGINT and SIGTERM among the signals that are caught.
        let caught = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let mask = status
                .lines()
                .find_map(|it| it.strip_prefix("SigCgt:"))
                .unwrap();
            u64::from_str_radix(mask.trim(), 16).unwrap() & (1 << 1 | 1 << 14)
        };
        assert_eq!(
            values(vector(&[2.0], &cpu().amp(Precision::F16).unwrap())),
            [2.0]
        );
        assert_eq!((caught(), log::max_level()), (0, log::LevelFilter::Off));
    });
}

#[test]
fn a_server_needs_devices_of_one_backend_a_free_port_and_off_loopback_a_token() {
    assert_refused(Server::new([]).host(), "no devices");
    assert_refused(Server::new([cpu(), gpu()]).host(), "several backends");
    assert_refused(
        Server::new([cpu()]).with_token("").listen(any_port()),
        "token is empty",
    );
    // With no devices, it would not bind even if the check were missing.
    assert_refused(
        Server::new([]).listen("0.0.0.0:0".parse().unwrap()),
        "needs a token",
    );
    let taken = TcpListener::bind(any_port()).unwrap();
    let address = taken.local_addr().unwrap();
    assert_refused(Server::new([cpu()]).listen(address), &address.to_string());
}

#[test]
fn a_wrong_token_a_closed_port_and_a_bad_url_are_errors() {
    alone(&[], || {
        let url = format!(
            "ws://{}",
            Server::new([cpu()])
                .with_token("right")
                .listen(any_port())
                .unwrap()
        );
        for token in [None, Some("wrong")] {
            assert_refused(connect(&url, token), "the token is wrong or missing");
        }
        assert_eq!(connect(&url, Some("right")).unwrap().len(), 1);

        let closed = TcpListener::bind(any_port()).unwrap().local_addr().unwrap();
        assert_refused(
            connect(&format!("ws://{closed}"), None),
            "Is the server running?",
        );
        assert_refused(connect("ws://127.0.0.1", None), "expected ws://HOST:PORT");
    });
}

#[test]
fn on_burns_own_server_the_scaler_is_portable_and_the_norm_can_be_registered() {
    alone(&[], || {
        let listener = TcpListener::bind(any_port()).unwrap();
        let url = format!("ws://{}", listener.local_addr().unwrap());
        let server = burn_safe_norm::remote::register(BackendServer::<Flex>::new([FlexDevice]));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.spawn(server.serve_async(WebSocketTransport::from_listener(listener)));

        let device = Device::remote_options(&RemoteHost::websocket(&url))
            .init()
            .unwrap()
            .autodiff();
        burn_safe_norm::remote::assume_registered(&device);
        let mut model = wrap(layer(1, &device), modest());
        let grads = model.backward(
            model
                .forward(model.cast(column(&[1.0, 3.0], &device)))
                .sum(),
        );
        model
            .step(&mut FusedSgdConfig::new().init(), 0.5, grads)
            .unwrap();
        assert_eq!(values(model.beta.val()), [-1.0]);
        assert_close(&statistics(&model), &[0.2, 1.0], 1e-6);

        assert_refused(connect(&url, Some("any")), "not burn-amp's server");
        runtime.shutdown_background();
    });
}

#[test]
fn with_its_operations_registered_the_norm_runs_as_kernels_on_half_activations() {
    alone(&[], || {
        let device = hosted(gpu(), true);
        let x = column(&[-300.0, 0.0, 300.0], &device).require_grad();
        let names = launches(&device, || {
            let output = layer(1, &device).forward(x.clone().matmul(Tensor::ones([1, 1], &device)));
            // A sum in f16 has no room for the second term.
            let other = column(&[2048.0; 3], &device).matmul(Tensor::ones([1, 1], &device));
            assert_eq!(held(output.clone() + other), [2047.0, 2048.0, 2050.0]);
            // The middle value's own gradient less the mean one, over a deviation of 244.95.
            let grads = (output * column(&[0.0, 734.85, 0.0], &device))
                .sum()
                .backward();
            assert_close(&values(x.grad(&grads).unwrap()), &[-1.0, 2.0, -1.0], 2e-3);
        });
        assert_eq!(
            names
                .iter()
                .filter(|it| it.contains("burn_safe_norm"))
                .count(),
            6
        );
    });
}
