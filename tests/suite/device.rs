//! Opening devices by name.

use burn_recurrent::{
    Error,
    device::{DeviceChoice, has_tensor_cores, local_gpu, name, open},
};

use crate::support::{Logs, devices, in_fresh_process_with};

#[test]
fn choices_parse_as_they_print() {
    for text in ["auto", "cpu", "wgpu", "wgpu:0", "cuda", "cuda:3", "rocm", "rocm:1"] {
        assert_eq!(text.parse::<DeviceChoice>().unwrap().to_string(), text);
        let choice: DeviceChoice = serde_json::from_value(text.into()).unwrap();
        assert_eq!(serde_json::to_value(choice).unwrap(), text);
    }
    let error = "gpu".parse::<DeviceChoice>().unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }), "{error:?}");
    assert!(
        error.to_string().ends_with(
            "is \"gpu\", but needs auto, cpu, wgpu[:N], cuda[:N] or rocm[:N]. Vulkan and Metal are `wgpu`"
        ),
        "{error}"
    );
}

#[test]
fn names_give_the_runtime() {
    for (runtime, device) in devices() {
        let text = name(&device.autodiff());
        assert!(text.to_lowercase().contains(runtime), "{runtime} is named {text}");
    }
}

#[test]
fn an_adapter_opens_by_its_index_and_a_missing_one_lists_the_others() {
    for (_, device) in devices().into_iter().filter(|(runtime, _)| *runtime == "wgpu") {
        let error = open(DeviceChoice::WgpuIndex(99)).unwrap_err().to_string();
        let listed = |index: &usize| error.contains(&format!("wgpu:{index} is "));
        let names = Vec::from_iter(
            (0..)
                .take_while(listed)
                .filter_map(|index| open(DeviceChoice::WgpuIndex(index)).ok())
                .map(|device| name(&device)),
        );
        assert!(names.contains(&name(&device)), "{names:?} after {error}");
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
    in_fresh_process_with(concat!(module_path!(), "::missing_drivers_are_errors"), &variables, || {
        for (choice, is_built) in
            [(DeviceChoice::Wgpu, cfg!(feature = "wgpu")), (DeviceChoice::Cuda, cfg!(feature = "cuda"))]
        {
            let error = open(choice).unwrap_err().to_string();
            assert!(error.contains(if is_built { "driver" } else { "feature" }), "{error}");
        }
        let logs = Logs::capture();
        assert_eq!(name(&open(DeviceChoice::Auto).unwrap()), "CPU");
        let warnings = logs.take_warnings().concat();
        assert!(warnings.contains("using the CPU. CUDA: ") && warnings.contains("wgpu: "), "{warnings}");
        String::new()
    });
}

#[test]
#[cfg(all(feature = "cuda", target_os = "linux"))]
fn cuda_keeps_its_kernels_where_it_can() {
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

#[test]
fn a_rank_takes_its_local_gpu() {
    let cases: [(&[(&str, &str)], &str); 5] = [
        (&[], "[0, 0, 0]"),
        (&[("SLURM_LOCALID", "3")], "[0, 1, 3]"),
        (&[("MPI_LOCALRANKID", "2")], "[0, 0, 2]"),
        (&[("OMPI_COMM_WORLD_LOCAL_RANK", "5")], "[0, 1, 5]"),
        (&[("SLURM_LOCALID", "0"), ("OMPI_COMM_WORLD_LOCAL_RANK", "1")], "[0, 1, 1]"),
    ];
    for (variables, want) in cases {
        let test = concat!(module_path!(), "::a_rank_takes_its_local_gpu");
        let Some(got) = in_fresh_process_with(test, variables, || format!("{:?}", [1, 2, 8].map(local_gpu)))
        else {
            return;
        };
        assert_eq!(got, want, "with {variables:?}");
    }
}

#[test]
fn only_ampere_and_later_have_tensor_cores() {
    let test = concat!(module_path!(), "::only_ampere_and_later_have_tensor_cores");
    let names = || {
        devices().into_iter().filter(|(_, device)| has_tensor_cores(device)).map(|(name, _)| name).collect()
    };
    let Some(on_turing) = in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", "turing")], names) else {
        return;
    };
    assert_eq!(on_turing, "");
    assert_eq!(names(), if devices().iter().any(|(name, _)| *name == "cuda") { "cuda" } else { "" });
}

/// Stand-ins for NVIDIA's two libraries answer from the environment.
#[test]
#[cfg(all(feature = "cuda", target_os = "linux"))]
fn cuda_names_the_reason_why_it_does_not_start() {
    const STAND_IN: &str = r#"
        #include <stdlib.h>
        int cuInit(unsigned flags) { return atoi(getenv("STATUS")); }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER")); return 0; }
        int nvrtcVersion(int *major, int *minor) { *major = 13; *minor = 5; return 0; }
    "#;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("cuda.c"), STAND_IN).unwrap();
    for library in ["libcuda.so", "libnvrtc.so"] {
        let mut compile = std::process::Command::new("cc");
        compile.args(["-shared", "-fPIC", "cuda.c", "-o", library]).current_dir(&folder);
        assert!(compile.status().unwrap().success());
    }
    let folder = folder.path().to_str().unwrap();
    for (choice, status, driver, reason) in [
        ("cuda", "100", "13050", "finds no GPU"),
        ("cuda", "803", "13050", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("cuda:2", "0", "13050", "end at cuda:1"),
        ("cuda", "0", "12080", "the CUDA toolkit, 13.5, is newer than the driver, which runs 12.8"),
        ("cuda:1", "0", "13050", "set CUDA_PATH"),
    ] {
        let test = concat!(module_path!(), "::cuda_names_the_reason_why_it_does_not_start");
        let variables = [
            ("LD_LIBRARY_PATH", folder),
            ("CUDA_PATH", folder),
            ("CHOICE", choice),
            ("STATUS", status),
            ("DRIVER", driver),
        ];
        let attempt = || open(std::env::var("CHOICE").unwrap().parse().unwrap()).unwrap_err().to_string();
        let Some(error) = in_fresh_process_with(test, &variables, attempt) else { return };
        assert!(error.contains(reason), "{error}");
    }
}
