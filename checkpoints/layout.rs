//! Where one of our parameters is among a file's tensors. Loading and exporting both follow it.

use std::ops::Range;

use super::files::Value;

/// The rows that are transposed together, so that whole cache lines are written.
const BAND: usize = 32;

/// One of our parameters, as parts that are joined along their first axis.
pub(super) struct Layout {
    pub parts: Vec<Part>,
    /// Whether they then make the transpose of our matrix. Otherwise the values are in our order.
    pub is_transposed: bool,
    /// Whether they hold the parameter less 1.
    pub is_offset: bool,
}

/// A tensor, or a share of one whose runs of values belong to several parameters in turn.
pub(super) struct Part {
    pub name: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    run: usize,
    turn: usize,
    turns: usize,
}

impl Part {
    pub fn new(name: impl Into<String>, shape: &[usize]) -> Self {
        Self::shared(name, shape, shape.iter().product(), [0, 1])
    }

    /// Takes run number `turn` of every `turns`.
    pub fn shared(name: impl Into<String>, shape: &[usize], run: usize, [turn, turns]: [usize; 2]) -> Self {
        Self { name: name.into(), shape: shape.into(), run, turn, turns }
    }

    /// The stretches of these indices of the tensor that are the part's.
    pub fn stretches(&self, within: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (within.start / self.run..within.end.div_ceil(self.run))
            .filter(|run| run % self.turns == self.turn)
            .map(move |run| within.start.max(run * self.run)..within.end.min((run + 1) * self.run))
    }

    fn len(&self) -> usize {
        self.shape.iter().product::<usize>() / self.turns
    }
}

impl Layout {
    pub fn new(parts: impl Into<Vec<Part>>) -> Self {
        Self { parts: parts.into(), is_transposed: false, is_offset: false }
    }

    /// One tensor, with its values in our order.
    pub fn whole(name: impl Into<String>, shape: &[usize]) -> Self {
        Self::new([Part::new(name, shape)])
    }

    /// A vector, or the matrix of a linear layer, which PyTorch keeps as `[outputs, inputs]`.
    pub fn layer(name: impl Into<String>, dims: &[usize]) -> Self {
        match *dims {
            [inputs, outputs] => Self::whole(name, &[outputs, inputs]).transposed(),
            _ => Self::whole(name, dims),
        }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// The same tensors, with `prefix` before their names.
    pub fn after(mut self, prefix: &str) -> Self {
        self.parts.iter_mut().for_each(|part| part.name.insert_str(0, prefix));
        self
    }

    /// Starts the parameter of this shape, to which each part's values are then added in order.
    pub fn assemble<T: Value>(&self, dims: &[usize]) -> Assembly<T> {
        Assembly::new(dims, self.is_transposed, if self.is_offset { 1.0 } else { 0.0 })
    }

    /// Puts the parameter's share of the tensor `name` among that tensor's values, which start empty.
    pub fn scatter(&self, values: Vec<f32>, dims: &[usize], name: &str, tensor: &mut Vec<f32>) {
        let mut values = match *dims {
            [rows, columns] if self.is_transposed => {
                let mut assembly = Assembly::new(&[columns, rows], true, 0.0);
                values.chunks(columns).for_each(|row| assembly.add(row));
                assembly.finish()
            }
            _ => values,
        };
        if self.is_offset {
            values.iter_mut().for_each(|value| *value -= 1.0);
        }
        if let [Part { turns: 1, .. }] = self.parts[..] {
            return *tensor = values;
        }
        let mut rest = &values[..];
        for part in &self.parts {
            let mut share = rest.split_off(..part.len()).expect("the parts make up the parameter");
            if part.name == name {
                tensor.resize(part.len() * part.turns, 0.0);
                for stretch in part.stretches(0..tensor.len()) {
                    let run = share.split_off(..stretch.len()).expect("the stretches make up the part");
                    tensor[stretch].copy_from_slice(run);
                }
            }
        }
    }
}

/// A parameter in the making. A matrix is transposed as it arrives, so that it never exists twice.
pub(super) struct Assembly<T> {
    values: Vec<T>,
    offset: f32,
    /// Our shape, if columns arrive in place of rows.
    transposed: Option<[usize; 2]>,
    /// The columns that have arrived and are not yet in place.
    band: Vec<f32>,
    placed_columns: usize,
}

impl<T: Value> Assembly<T> {
    fn new(dims: &[usize], is_transposed: bool, offset: f32) -> Self {
        let (count, transposed) = (dims.iter().product(), dims.try_into().ok().filter(|_| is_transposed));
        let values = if transposed.is_some() { vec![T::default(); count] } else { Vec::with_capacity(count) };
        Self { values, offset, transposed, band: Vec::new(), placed_columns: 0 }
    }

    pub fn add(&mut self, run: &[f32]) {
        let Some([rows, _]) = self.transposed else {
            return self.values.extend(run.iter().copied().map(T::narrowed));
        };
        self.band.extend(run);
        if self.band.len() >= BAND * rows {
            self.place_band();
        }
    }

    pub fn finish(mut self) -> Vec<T> {
        self.place_band();
        // Adding 0 would change a −0.
        if self.offset != 0.0 {
            self.values.iter_mut().for_each(|value| *value = T::narrowed(value.widened() + self.offset));
        }
        self.values
    }

    fn place_band(&mut self) {
        let Some([rows, columns]) = self.transposed else { return };
        let count = self.band.len() / rows;
        for (index, row) in self.values.chunks_exact_mut(columns).enumerate() {
            for (value, column) in row[self.placed_columns..].iter_mut().zip(self.band.chunks_exact(rows)) {
                *value = T::narrowed(column[index]);
            }
        }
        self.band.drain(..count * rows);
        self.placed_columns += count;
    }
}
