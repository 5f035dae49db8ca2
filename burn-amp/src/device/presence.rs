//! Signs of a GPU that need no driver or backend.

use std::path::Path;

const PCI_VENDORS: [(&str, &str); 3] = [
    ("0x10de", "an NVIDIA GPU"),
    ("0x1002", "an AMD GPU"),
    ("0x8086", "an Intel GPU"),
];
const PCI_DISPLAY_CLASS: &str = "0x03";

/// What Linux shows under `root`. A container sees the host's PCI devices even without access to them.
pub fn gpu_under(root: &Path) -> Option<&'static str> {
    let devices = std::fs::read_dir(root.join("sys/bus/pci/devices"));
    let vendor_of_gpu = |device: std::fs::DirEntry| {
        let read = |name: &str| std::fs::read_to_string(device.path().join(name)).ok();
        read("vendor").filter(|_| read("class").is_some_and(|it| it.starts_with(PCI_DISPLAY_CLASS)))
    };
    let devices = devices.into_iter().flatten().flatten();
    let vendors: Vec<_> = devices.filter_map(vendor_of_gpu).collect();
    let is_present = |(id, _): &(&str, _)| vendors.iter().any(|vendor| vendor.trim() == *id);
    let on_the_bus = PCI_VENDORS.into_iter().find(is_present);

    // Sandboxes and WSL show no bus.
    let nodes = [("dev/nvidiactl", "an NVIDIA GPU"), ("dev/dxg", "a GPU")];
    let by_node = nodes.into_iter().find(|(node, _)| root.join(node).exists());
    on_the_bus.or(by_node).map(|(_, name)| name)
}

#[test]
fn a_gpu_shows_on_the_bus_or_by_its_device_file_and_other_hardware_does_not() {
    let root = std::env::temp_dir().join(format!("burn-amp-presence-{}", std::process::id()));
    let write = |path: &str, text: &str| {
        std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        std::fs::write(root.join(path), format!("{text}\n")).unwrap();
    };
    let add = |slot: &str, vendor: &str, class: &str| {
        write(&format!("sys/bus/pci/devices/{slot}/vendor"), vendor);
        write(&format!("sys/bus/pci/devices/{slot}/class"), class);
        gpu_under(&root)
    };
    assert_eq!(gpu_under(&root), None);
    assert_eq!(add("network", "0x8086", "0x020000"), None);
    assert_eq!(add("console", "0x1a03", "0x030000"), None);
    write("dev/dxg", "");
    assert_eq!(gpu_under(&root), Some("a GPU"));
    assert_eq!(add("chip", "0x8086", "0x030000"), Some("an Intel GPU"));
    assert_eq!(add("compute", "0x10de", "0x030200"), Some("an NVIDIA GPU"));
    std::fs::remove_dir_all(root).unwrap();
}
