//! `tidegate info`.

use serde_json::Value;

use crate::support::{Run, assert_says, keys, number, on_device, on_sim};

fn list<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    object[key].as_array().unwrap()
}

#[test]
fn every_device_is_described_and_whatever_is_lacking_has_a_reason() {
    let report = on_device(&["info"]).json();
    assert_eq!(keys(&report), ["device", "devices", "unavailable"]);
    let (devices, unavailable) = (list(&report, "devices"), list(&report, "unavailable"));
    let has = |entries: &[Value], name: &str| entries.iter().any(|entry| entry["device"] == name);
    assert!(has(devices, "sim"));
    assert!(has(devices, "cuda:0") || has(unavailable, "cuda") || has(unavailable, "cuda:0"), "{report}");
    assert!(unavailable.iter().all(|entry| entry["reason"].is_string()), "{report}");

    for device in devices {
        assert_eq!(
            keys(device).join(" "),
            "compute_capability device features free_bytes host_accessible_backends name simulated total_bytes watchdog"
        );
        assert!(number(device, "free_bytes") <= number(device, "total_bytes"));
        let backends = list(device, "host_accessible_backends");
        assert!(backends.iter().any(|backend| backend["available"] == true), "{device}");
        for feature in list(device, "features").iter().chain(backends) {
            assert_eq!(keys(feature), ["available", "name", "reason"]);
            assert_eq!(feature["available"], !feature["reason"].is_string(), "{feature}");
        }
    }
}

#[test]
fn the_flag_describes_one_device_alone() {
    let text = on_sim(&["info"]).text();
    assert_says(&text, &["simulated device", "192.00 GiB", "virtual memory: yes", "GDRCopy: ", "Commands run on sim"]);
    assert!(!text.contains("cuda"), "{text}");
    on_device(&["info", "--device", "cuda:999"]).fails(1, &["is not available"]);
}
