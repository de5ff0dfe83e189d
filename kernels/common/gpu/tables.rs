//! Tables that tell kernels where packed sequences lie. Each is uploaded once, however many launches read it.

use std::{
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
};

use burn::{
    backend::fusion::custom::StreamId,
    tensor::{Bytes, DType},
};
use burn_cubecl::tensor::CubeTensor;

use super::cube::upload;
use crate::common::Sequences;

/// A table's name, and every number that its words depend on besides the spans.
pub type Key = (&'static str, Vec<usize>);
type Fill = Box<dyn Fn(&Sequences) -> Vec<u32> + Send>;

#[derive(Default)]
pub struct Tables(Mutex<Vec<Table>>);

struct Table {
    key: Key,
    /// A buffer of another stream would make this one wait, which spoils a recording.
    stream: StreamId,
    buffer: CubeTensor,
    fill: Fill,
}

impl Tables {
    fn lock(&self) -> MutexGuard<'_, Vec<Table>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tables").finish_non_exhaustive()
    }
}

impl Sequences {
    /// The words that `fill` gives, on the device of `beside`, unless the sequences are whole rows. With a
    /// capacity, `fill` must give as many words for any sequences that it holds. It must not hold these.
    pub fn table(
        &self,
        beside: &CubeTensor,
        key: Key,
        fill: impl Fn(&Sequences) -> Vec<u32> + Send + 'static,
    ) -> Option<CubeTensor> {
        let ((tables, readable), stream) = (self.tables()?, StreamId::current());
        let mut tables = tables.lock();
        let is_wanted = |table: &&Table| {
            table.key == key && table.stream == stream && table.buffer.device == beside.device
        };
        if let Some(table) = tables.iter().find(is_wanted) {
            return Some(table.buffer.clone());
        }
        let buffer = upload(beside, &fill(&readable()));
        tables.push(Table { key, stream, buffer: buffer.clone(), fill: Box::new(fill) });
        Some(buffer)
    }

    /// A table of these flags as f32, 1 for true.
    pub fn flag_table(
        &self,
        beside: &CubeTensor,
        name: &'static str,
        flags: fn(&Sequences) -> Vec<bool>,
    ) -> Option<CubeTensor> {
        let fill = move |own: &Self| flags(own).into_iter().map(|flag| f32::from(flag).to_bits()).collect();
        self.table(beside, (name, Vec::new()), fill).map(|table| CubeTensor { dtype: DType::F32, ..table })
    }

    /// The [`flag_table`](Self::flag_table) of [`padding`](Self::padding).
    pub(crate) fn padding_table(&self, beside: &CubeTensor) -> Option<CubeTensor> {
        self.flag_table(beside, "padding", Self::padding)
    }

    /// Makes every table of these sequences, which have a capacity or are growing, describe `other` ones, in its own buffer.
    pub fn refill_tables(&self, other: &Sequences) {
        let Some((tables, _)) = self.tables() else { return };
        let other = self.capacity().map_or_else(|| other.clone(), |capacity| other.filled_to(capacity));
        for Table { key, buffer, fill, .. } in &*tables.lock() {
            let words = fill(&other);
            assert_eq!(words.len(), buffer.meta.num_elements(), "{key:?} has outgrown {:?}", self.capacity());
            buffer.client.write(&buffer.handle, Bytes::from_elems(words));
        }
    }
}

/// The entries end to end, and then `filler` until there are `count`.
pub(crate) fn words<const N: usize>(
    mut entries: Vec<[usize; N]>,
    count: usize,
    filler: [usize; N],
) -> impl Iterator<Item = u32> {
    assert!(entries.len() <= count, "a table of {count} entries cannot hold {}", entries.len());
    entries.resize(count, filler);
    entries.into_iter().flatten().map(|word| word as u32)
}
