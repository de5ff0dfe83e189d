//! The ops, on every path.

/// Makes a test of each function for each op, named like `wkv7::lengths`.
macro_rules! test_each_op {
    ($($test:ident),+) => {
        test_each_recurrence!($($test),+);
        test_op!(causal_conv, CausalConv, $($test),+);
    };
}

macro_rules! test_each_recurrence {
    ($($test:ident),+) => {
        test_op!(wkv7, Wkv7, $($test),+);
        test_op!(gated_delta, GatedDelta, $($test),+);
        test_op!(ssd, Ssd, $($test),+);
        test_op!(kda, Kda, $($test),+);
        test_op!(mamba3, Mamba3, $($test),+);
    };
}

macro_rules! test_op {
    ($module:ident, $op:ident, $($test:ident),+) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test(crate::ops::harness::Op::$op);
            })+
        }
    };
}

mod autodiff;
pub mod compilation;
mod documents;
mod finite_differences;
mod fixtures;
mod full_device;
pub mod harness;
mod known_values;
mod limits;
mod long_memory;
mod parity;
mod plain_loops;
mod plans;
mod properties;
mod refusals;
mod repeatability;
pub mod steep_decay;
mod threads;
mod yardstick;

pub use fixtures::check_fixture;
