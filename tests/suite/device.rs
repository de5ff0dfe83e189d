//! Opening devices by name.

use burn_recurrent::{
    Error,
    device::{DeviceChoice, name, open},
};

use crate::support::devices;

#[test]
fn choices_parse_as_they_print() {
    for text in ["auto", "cpu", "wgpu", "cuda"] {
        assert_eq!(text.parse::<DeviceChoice>().unwrap().to_string(), text);
    }
    let error = "gpu".parse::<DeviceChoice>().unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }), "{error:?}");
    assert!(error.to_string().ends_with("is \"gpu\", but needs auto, cpu, wgpu or cuda"), "{error}");
}

#[test]
fn names_give_the_runtime() {
    for (runtime, device) in devices() {
        let text = name(&device.autodiff());
        assert!(text.to_lowercase().contains(runtime), "{runtime} is named {text}");
    }
}

#[test]
fn auto_passes_over_software_adapters() {
    let text = name(&open(DeviceChoice::Auto).unwrap());
    assert!(!text.contains("llvmpipe"), "{text}");
}

/// The variables hide every driver from the loaders that Linux uses.
#[test]
#[cfg(target_os = "linux")]
fn missing_drivers_are_errors() {
    let hidden = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"]
        .map(|variable| (variable, "/nonexistent"));
    let variables = [&hidden[..], &[("CUDA_VISIBLE_DEVICES", "-1")]].concat();
    crate::support::in_fresh_process_with(
        concat!(module_path!(), "::missing_drivers_are_errors"),
        &variables,
        || {
            for (choice, is_built) in
                [(DeviceChoice::Wgpu, cfg!(feature = "wgpu")), (DeviceChoice::Cuda, cfg!(feature = "cuda"))]
            {
                let error = open(choice).unwrap_err().to_string();
                assert!(error.contains(if is_built { "driver" } else { "feature" }), "{error}");
            }
            assert_eq!(name(&open(DeviceChoice::Auto).unwrap()), "CPU");
            String::new()
        },
    );
}

#[test]
#[cfg(all(feature = "cuda", target_os = "linux"))]
fn cuda_keeps_its_kernels_where_it_can() {
    use crate::support::{Logs, in_fresh_process_with};

    if !std::env::var("TEST_DEVICES").map_or(true, |names| names.contains("cuda")) {
        return;
    }
    // What opening the device does for its test kernel.
    let open_with = |cache: &std::path::Path| {
        let test = concat!(module_path!(), "::cuda_keeps_its_kernels_where_it_can");
        in_fresh_process_with(test, &[("XDG_CACHE_HOME", cache.to_str().unwrap())], || {
            let logs = Logs::capture();
            open(DeviceChoice::Cuda).unwrap();
            logs.take_compilations().concat()
        })
    };
    let folder = tempfile::tempdir().unwrap();
    let Some(first) = open_with(folder.path()) else { return };
    assert_eq!(first, "Compiling kernel");
    assert_eq!(open_with(folder.path()).unwrap(), "Using PTX cache");

    let shared = folder.path().join("shared");
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| open_with(&shared)))));
    assert_eq!(open_with(&shared).unwrap(), "Using PTX cache");

    let file = folder.path().join("file");
    std::fs::write(&file, "").unwrap();
    assert_eq!(open_with(&file).unwrap(), "Compiling kernel");
}
