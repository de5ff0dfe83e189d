//! The PTX instructions behind the hardware engines. Addresses are in the shared state space.

use cubecl::{intrinsic, ir::dialect::vector::CompositeConstructOp, prelude::*};

pub type Words = Vector<u32, Const<4>>;
pub type Quad = Vector<f32, Const<4>>;
pub type Pair = Vector<f32, Const<2>>;
pub type Accumulator = Vector<f32, Const<32>>;

/// An input of `gpu_asm!`, which would pass a mutable variable's address in place of its value.
#[cube]
#[allow(unused_variables)]
pub fn read<T: CubePrimitive>(value: T) -> T {
    intrinsic!(|scope| value.read_value(scope).into())
}

/// `N` consecutive registers as one operand. Inserting them one by one would copy it `N` times.
#[cube]
pub fn gather<T: Scalar, N: Size>(array: &Array<T>, #[comptime] first: usize) -> Vector<T, N> {
    let mut values = Sequence::<T>::new();
    #[unroll]
    for i in 0..N::value() {
        values.push(array[comptime![first + i]]);
    }
    construct::<T, N>(values)
}

#[cube]
#[allow(unused_variables)]
fn construct<T: Scalar, N: Size>(values: Sequence<T>) -> Vector<T, N> {
    intrinsic!(|scope| {
        let values = values.iter_cloned().map(|value| value.read_value(scope)).collect();
        let vector = Vector::<T, N>::__expand_as_type(scope);
        let construct = CompositeConstructOp::new(scope.ctx_mut(), vector, values);
        scope.register_with_result(&construct).into()
    })
}

#[cube]
pub fn shared_address<T: CubePrimitive>(pointer: *const T) -> u32 {
    let address: u32;
    gpu_asm!(
        "{{ .reg .b64 wide; cvta.to.shared.u64 wide, {pointer}; cvt.u32.u64 {address}, wide; }}",
        address = out(_) address, pointer = mem_out(_) pointer, options(explicit_mem),
    );
    address
}

/// `ld.shared` of one, two or four 32-bit values, `offset` bytes past `address`. Left to add a
/// constant itself, the compiler often makes it an `or`, which takes an instruction and a register.
#[cube]
pub fn load<T: CubePrimitive>(address: u32, #[comptime] offset: u32, #[comptime] kind: &str) -> T {
    let value: T;
    gpu_asm!(
        "ld.shared{kind} {value}, [{address} + {offset}];",
        value = out(_) value, address = in(_) read::<u32>(address), options(explicit_mem, reads_address_space shared),
    );
    value
}

#[cube]
pub fn store<T: CubePrimitive>(address: u32, value: T, #[comptime] kind: &str) {
    gpu_asm!(
        "st.shared{kind} [{address}], {value};",
        address = in(_) read::<u32>(address), value = in(_) read::<T>(value), options(explicit_mem, writes_address_space shared),
    );
}

#[cube]
pub fn load_matrices(address: u32, #[comptime] transpose: bool) -> Words {
    let suffix = comptime![if transpose { ".trans" } else { "" }];
    let words: Words;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {words}, [{address}];",
        words = out(_) words, address = in(_) read::<u32>(address), options(explicit_mem, reads_address_space shared),
    );
    words
}

#[cube]
pub fn store_matrices(address: u32, words: Words, #[comptime] transpose: bool) {
    let suffix = comptime![if transpose { ".trans" } else { "" }];
    gpu_asm!(
        "stmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 [{address}], {words};",
        address = in(_) read::<u32>(address), words = in(_) read::<Words>(words), options(explicit_mem, writes_address_space shared),
    );
}

/// Transposes an 8×8 matrix of which each lane holds a word.
#[cube]
pub fn transpose_matrix(word: u32) -> u32 {
    let result: u32;
    gpu_asm!(
        "movmatrix.sync.aligned.m8n8.trans.b16 {result}, {word};",
        result = out(_) result, word = in(_) read::<u32>(word), options(explicit_mem),
    );
    result
}

/// Starts a 16-byte copy from `offset` bytes past `source`.
#[cube]
pub fn copy_async(address: u32, source: *const Words, #[comptime] offset: u32) {
    gpu_asm!(
        "cp.async.cg.shared.global [{address}], [{source} + {offset}], 16;",
        address = in(_) read::<u32>(address), source = mem_in(_) source,
        options(explicit_mem, writes_address_space shared),
    );
}

/// Starts a 16-byte copy if `rows` is more than `row`. Otherwise it reads nothing and writes zeros.
#[cube]
pub fn copy_async_or_zero<T: CubePrimitive>(address: u32, source: *const T, rows: i32, #[comptime] row: u32) {
    gpu_asm!(
        "{{ .reg .pred skip; setp.le.s32 skip, {rows}, {row};",
        "cp.async.cg.shared.global [{address}], [{source}], 16, skip; }}",
        address = in(_) read::<u32>(address), source = mem_in(_) source, rows = in(_) read::<i32>(rows),
        options(explicit_mem, writes_address_space shared),
    );
}

#[cube]
pub fn prefetch<T: CubePrimitive>(source: *const T) {
    gpu_asm!("prefetch.global.L2 [{source}];", source = mem_in(_) source, options(explicit_mem));
}

#[cube]
pub fn commit_copies() {
    gpu_asm!("cp.async.commit_group;", options(explicit_mem, writes_address_space shared));
}

#[cube]
pub fn await_copies(#[comptime] groups_left: u32) {
    gpu_asm!("cp.async.wait_group {groups_left};", options(explicit_mem, writes_address_space shared));
}

/// Lets `wgmma` see this thread's earlier writes to shared memory.
#[cube]
pub fn fence_for_wgmma() {
    gpu_asm!("fence.proxy.async.shared::cta;", options(explicit_mem, writes_address_space shared));
}

/// Rounds two values to `kind`, which is `bf16` or `f16`, with `low` in the low half.
#[cube]
pub fn pack(low: f32, high: f32, #[comptime] kind: &str) -> u32 {
    let word: u32;
    gpu_asm!(
        "cvt.rn.{kind}x2.f32 {word}, {high}, {low};",
        word = out(_) word, high = in(_) read::<f32>(high), low = in(_) read::<f32>(low), options(pure, nomem),
    );
    word
}

#[cube]
pub fn f16_pair_to_bf16(pair: u32) -> u32 {
    let word: u32;
    gpu_asm!(
        "{{ .reg .b16 h0, h1; .reg .f32 f0, f1; mov.b32 {{h0, h1}}, {pair};",
        "cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.rn.bf16x2.f32 {word}, f1, f0; }}",
        word = out(_) word, pair = in(_) read::<u32>(pair), options(pure, nomem),
    );
    word
}

/// A copy that the compiler cannot see through.
#[cube]
pub fn opaque(value: u32) -> u32 {
    let copy: u32;
    gpu_asm!("mov.u32 {copy}, {value};", copy = out(_) copy, value = in(_) read::<u32>(value), options(explicit_mem));
    copy
}

#[cube]
pub fn exp2(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("ex2.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) read::<f32>(x), options(pure, nomem));
    y
}

#[cube]
pub fn recip(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("rcp.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) read::<f32>(x), options(pure, nomem));
    y
}

/// Each is off by about 2⁻²² of the angle's size, as the angle itself is.
#[cube]
pub fn cosine_and_sine(x: f32) -> (f32, f32) {
    let cosine: f32;
    let sine: f32;
    gpu_asm!("cos.approx.ftz.f32 {y}, {x};", y = out(_) cosine, x = in(_) read::<f32>(x), options(pure, nomem));
    gpu_asm!("sin.approx.ftz.f32 {y}, {x};", y = out(_) sine, x = in(_) read::<f32>(x), options(pure, nomem));
    (cosine, sine)
}

#[cube]
pub fn root(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("sqrt.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) read::<f32>(x), options(pure, nomem));
    y
}

/// A 16×16 by 16×8 product of bf16, added to `c`.
#[cube]
pub fn mma(a: Words, b0: u32, b1: u32, c: Quad) -> Quad {
    mma_of(a, b0, b1, c, "bf16")
}

/// [`mma`] of `kind`, which is `bf16` or `f16`.
#[cube]
pub fn mma_of(a: Words, b0: u32, b1: u32, c: Quad, #[comptime] kind: &str) -> Quad {
    let d: Quad;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {d}, {a}, {{{b0}, {b1}}}, {c};",
        d = out(_) d, a = in(_) read::<Words>(a), b0 = in(_) read::<u32>(b0), b1 = in(_) read::<u32>(b1), c = in(_) read::<Quad>(c), options(nomem),
    );
    d
}

/// `gpu_asm!` has no operands that are both read and written, so the accumulator's 32 registers are
/// moved from the inputs to the outputs. `ptxas` makes them the same registers again.
fn pass_accumulator() -> String {
    (0..32).map(|index| format!("mov.f32 %{index}, %{};", 32 + index)).collect()
}

/// Makes `name` the descriptor of a step of sixteen summed values, from the low word in operand `register`.
pub fn describe(name: &str, register: u32, step: u32, sums_over_rows: bool) -> String {
    // The high word: eight-row groups lie 1,024 bytes apart, with the 128-byte swizzle.
    const LAYOUT: u32 = (1024 >> 4) | (1 << 30);
    let bytes = step / 4 * super::TILE + step % 4 * if sums_over_rows { 16 * 128 } else { 32 };
    format!("add.u32 low, %{register}, {}; mov.b64 {name}, {{low, {LAYOUT}}};\n", bytes >> 4)
}

/// A whole product by `wgmma`, which runs until [`await_wgmma`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wgmma {
    /// Whether the left operand is transposed, or `None` if it is in registers.
    pub left_transposed: Option<bool>,
    pub right_transposed: bool,
    pub blocks: u32,
    pub accumulate: bool,
}

impl Wgmma {
    /// The instructions, over the registers that [`wgmma`] binds: the result, the addend, the right
    /// operand's descriptor, and then the left operand's descriptor or registers.
    fn instructions(self) -> String {
        const RIGHT: u32 = 64;
        const LEFT: u32 = 65;

        let list = |registers: std::ops::Range<u32>| {
            format!("{{{}}}", registers.map(|index| format!("%{index}")).collect::<Vec<_>>().join(","))
        };

        let mut text = String::from(".reg .b32 low; .reg .b64 left, right;\n");
        if self.accumulate {
            text += &pass_accumulator();
        }
        text += "wgmma.fence.sync.aligned;\n";
        for step in 0..4 * self.blocks {
            text += &describe("right", RIGHT, step, !self.right_transposed);
            let (left, left_flag) = match self.left_transposed {
                Some(transposed) => {
                    text += &describe("left", LEFT, step, transposed);
                    ("left".into(), format!(" {},", u8::from(transposed)))
                }
                None => (list(LEFT + 4 * step..LEFT + 4 * step + 4), String::new()),
            };
            text += &format!(
                "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {}, {left}, right, {}, 1, 1,{left_flag} {};\n",
                list(0..32),
                u8::from(self.accumulate || step > 0),
                u8::from(!self.right_transposed),
            );
        }
        text + "wgmma.commit_group.sync.aligned;"
    }
}

/// The low word of a `wgmma` descriptor.
#[cube]
pub fn descriptor(address: u32) -> u32 {
    (address >> 4) | (1u32 << 16)
}

#[cube]
pub fn wgmma<Left: CubePrimitive>(
    addend: Accumulator,
    left: Left,
    right: u32,
    #[comptime] product: Wgmma,
) -> Accumulator {
    let instructions = comptime![product.instructions()];
    let result: Accumulator;
    // `gpu_asm!` cannot name one element of a vector, so the instructions use register numbers, and
    // the comment only tells it that the operands are used.
    gpu_asm!(
        "{{ /* {result} {addend} {right} {left} */ {instructions} }}",
        result = out(_) result, addend = in(_) read::<Accumulator>(addend), right = in(_) read::<u32>(right), left = in(_) read::<Left>(left),
        options(explicit_mem, reads_address_space shared),
    );
    result
}

/// Waits for every `wgmma`, and ties later uses of the accumulator to that.
#[cube]
pub fn await_wgmma(accumulator: Accumulator) -> Accumulator {
    let moves = comptime![pass_accumulator()];
    let result: Accumulator;
    gpu_asm!(
        "/* {result} {accumulator} */ wgmma.wait_group.sync.aligned 0; {moves}",
        result = out(_) result, accumulator = in(_) read::<Accumulator>(accumulator),
        options(explicit_mem, reads_address_space shared),
    );
    result
}
