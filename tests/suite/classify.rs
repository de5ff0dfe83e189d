//! The `classify` example.

#[path = "../../examples/classify/main.rs"]
mod example;

use clap::Parser;

use crate::support::in_fresh_process;

/// In its own process, since the run seeds the device and listens for signals.
#[test]
fn learns_to_tell_the_novels_apart() {
    let Some(output) = in_fresh_process(concat!(module_path!(), "::learns_to_tell_the_novels_apart"), || {
        let (flags, mut output) =
            (["classify", "--device", "cpu", "--steps", "150", "--width", "16"], Vec::new());
        assert_eq!(example::run(&Parser::parse_from(flags), &mut output).unwrap(), 0);
        String::from_utf8(output).unwrap()
    }) else {
        return;
    };
    let percentages = output.split(' ').filter_map(|word| word.split_once('%')?.0.parse().ok());
    let [accuracy, baseline]: [f64; 2] = Vec::from_iter(percentages).try_into().unwrap();
    assert!(baseline < 30.0 && accuracy > 50.0, "{output}");
}
