//! The classifier, and what it tells the trainer and the run.

use burn::{
    config::Config,
    module::Module,
    nn::{Embedding, EmbeddingConfig, Initializer, Linear, LinearConfig},
    tensor::{Device, Int, Tensor},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Bidirectional, Block},
    models::{Stack, StackConfig},
    run::TaskConfig,
    train::{Activations, CrossEntropy, Inputs, Task},
};

/// Padded rows of words, with their true lengths, and the novel of each.
pub struct Batch {
    pub words: Tensor<2, Int>,
    pub documents: Documents,
    pub novels: Tensor<1, Int>,
}

#[derive(Config, Debug)]
pub struct ClassifierConfig {
    pub vocabulary: usize,
    pub classes: usize,
    /// Of each direction.
    pub stack: StackConfig,
}

#[derive(Module, Debug)]
pub struct Classifier {
    embedding: Embedding,
    encoder: Bidirectional<Stack>,
    head: Linear,
}

impl TaskConfig for ClassifierConfig {
    type Task = Classifier;

    fn validate(&self) -> Result<(), Error> {
        self.stack.validate()
    }

    fn init(&self, device: &Device) -> Classifier {
        let (width, small) = (self.stack.width, Initializer::Normal { mean: 0.0, std: 0.1 });
        Classifier {
            embedding: EmbeddingConfig::new(self.vocabulary, width).with_initializer(small).init(device),
            encoder: Bidirectional::concatenating(self.stack.init(device), self.stack.init(device)),
            head: LinearConfig::new(2 * width, self.classes).init(device),
        }
    }
}

impl Classifier {
    /// `[rows, classes]`
    pub fn logits(&self, words: Tensor<2, Int>, documents: &Documents) -> Result<Tensor<2>, Error> {
        let (y, _) = self.encoder.try_forward(self.embedding.forward(words), Some(documents), None)?;
        Ok(self.head.forward(documents.mean_pool(y)?))
    }
}

impl Task for Classifier {
    type Batch = Batch;

    fn inputs(&self, Batch { words, documents, novels }: Batch) -> Result<Inputs, Error> {
        Ok(Inputs::new("words", words).with("novels", novels).with_documents(&documents))
    }

    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
        Ok(inputs.count_rows())
    }

    fn loss(&self, inputs: &Inputs, _: Activations, cross_entropy: CrossEntropy) -> Result<Tensor<1>, Error> {
        let logits =
            self.logits(inputs.int("words")?, inputs.documents().expect("`inputs` gives documents"))?;
        cross_entropy.mean(logits.unsqueeze(), inputs.int::<1>("novels")?.unsqueeze())
    }
}
