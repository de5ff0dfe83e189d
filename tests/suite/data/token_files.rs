//! binidx and llm.c files, as their own projects write them.

use std::fs;

use burn_recurrent::data::Tokenizer;

use super::{Folder, assert_refused, read_sample, sample, tokens, upstream_tokens, with_ends, world};

fn shard(tokens: &[u16]) -> Vec<u8> {
    let mut header = [0u32; 256];
    header[..3].copy_from_slice(&[20240520, 1, tokens.len() as u32]);
    header
        .iter()
        .flat_map(|field| field.to_le_bytes())
        .chain(tokens.iter().flat_map(|t| t.to_le_bytes()))
        .collect()
}

#[test]
fn token_files_give_the_same_corpus_as_their_text() {
    let (folder, world) = (Folder::new(), world());
    let text = folder.config([sample("documents.jsonl")]).open(&world).unwrap();
    for name in ["rwkv-lm", "rwkv-lm.bin", "rwkv-lm.idx", "megatron", "llmc-gpt2.bin", "llmc-llama3.bin"] {
        let corpus = folder.config([sample(name)]).open(&world).unwrap();
        assert_eq!(tokens(&corpus), with_ends(upstream_tokens("world"), 0), "{name}");
        assert_eq!(corpus.summary().difference(text.summary()), None, "{name}");
        assert_eq!(corpus.summary().documents, 5, "{name}");
    }
}

#[test]
fn a_folder_may_mix_formats_and_holds_a_pair_once() {
    let folder = Folder::new();
    let files = [
        ("A.v1.BIN", "rwkv-lm.bin"),
        ("A.v1.IDX", "rwkv-lm.idx"),
        ("b.jsonl", "documents.jsonl"),
        ("c.bin", "llmc-gpt2.bin"),
        ("d.bin", "megatron.bin"),
        ("d.idx", "megatron.idx"),
        ("e.parquet", "snappy.parquet"),
    ];
    for (name, source) in files {
        folder.write(&format!("all/{name}"), read_sample(source));
    }
    let (config, once) = (folder.config([folder.path("all")]), with_ends(upstream_tokens("world"), 0));
    let corpus = config.open(&world()).unwrap();
    for start in 0..corpus.tokens() - 70 {
        assert_eq!(corpus.read(start..start + 70), once.repeat(5)[start as usize..][..70]);
    }
    assert_eq!(
        tokens(&config.with_excluded([folder.path("all/A.v1")]).open(&world()).unwrap()),
        once.repeat(4)
    );
}

#[test]
fn a_document_runs_on_from_shard_to_shard_but_not_into_other_files() {
    let folder = Folder::new();
    for (index, tokens) in [&[255, 1, 2][..], &[3, 255, 4], &[], &[255, 5]].into_iter().enumerate() {
        folder.write(&format!("all/{index}.bin"), shard(tokens));
    }
    folder.write("all/text.txt", "a\n");
    let corpus = folder.config([folder.path("all")]).open(&Tokenizer::bytes()).unwrap();
    assert_eq!(tokens(&corpus), [1, 2, 3, 255, 4, 255, 5, 255, 97, 10, 255]);
}

#[test]
fn llama_3_s_start_token_separates_a_shard_s_documents() {
    let folder = Folder::new();
    let tokenizer = Tokenizer::open(folder.write("vocab.txt", "9 '<|begin_of_text|>' 17")).unwrap();
    for (stored, expected) in
        [([9, 1, 2, 9, 3], &[1, 2, 0, 3, 0][..]), ([1, 2, 9, 3, 4], &[1, 2, 0, 3, 4, 0])]
    {
        let corpus = folder.config([folder.write("a.bin", shard(&stored))]).open(&tokenizer).unwrap();
        assert_eq!(tokens(&corpus), expected);
    }
}

#[test]
fn a_shard_is_mapped_where_it_lies() {
    let (folder, stored): (_, Vec<_>) =
        (Folder::new(), (0..600_000).map(|place| (place % 251) as u16).collect());
    let corpus = folder.open("a.bin", shard(&stored)).unwrap();
    assert!(tokens(&corpus) == with_ends([stored.into_iter().map(u32::from).collect()], 255));
    assert!(fs::metadata(&folder.cached(".tokens")[0]).unwrap().len() < 1000);
}

#[test]
fn a_token_past_the_vocabulary_is_located() {
    let (folder, mut stored) = (Folder::new(), vec![1; 300_000]);
    stored[290_000] = 256;
    let parts = ["a.bin, byte 581024", "token 256 is outside the vocabulary of 256 of the tokenizer bytes"];
    assert_refused(folder.open("a.bin", shard(&stored)), &parts);

    let mut negative = read_sample("megatron.bin");
    negative[8..12].fill(0xff);
    folder.write("b.idx", read_sample("megatron.idx"));
    assert_refused(
        folder.config([folder.write("b.bin", negative)]).open(&world()),
        &["b.bin, byte 8", "token -1 "],
    );
}

#[test]
fn a_token_file_cut_anywhere_is_refused() {
    let (folder, world) = (Folder::new(), world());
    for (name, partner, shortest) in [
        ("rwkv-lm.bin", "rwkv-lm.idx", 0),
        ("rwkv-lm.idx", "rwkv-lm.bin", 0),
        ("llmc-gpt2.bin", "world.txt", 4),
    ] {
        let whole = read_sample(name);
        folder.write(partner, read_sample(partner));
        for length in (shortest..whole.len()).step_by(whole.len() / 12).chain([whole.len() - 1]) {
            let corpus = folder.config([folder.write(name, &whole[..length])]).open(&world);
            assert_refused(corpus, &[&format!("{name}, byte {length}: the file is truncated")]);
        }
    }
}

#[test]
fn a_wrong_header_or_index_is_refused() {
    let (folder, world) = (Folder::new(), world());
    let cases = [
        ("rwkv-lm.idx", 0, "byte 0: is not a binidx index"),
        ("rwkv-lm.idx", 9, "byte 9: has binidx version 99"),
        ("rwkv-lm.idx", 17, "byte 17: has token type 99"),
        ("rwkv-lm.idx", 25, "byte 142: the file is truncated"),
        ("rwkv-lm.idx", 62, "byte 62: sequence 1 starts at 99"),
        ("rwkv-lm.idx", 102, "byte 102: a document ends at sequence 99"),
        ("llmc-gpt2.bin", 0, "byte 0: is neither an llm.c shard"),
        ("llmc-gpt2.bin", 4, "byte 4: has llm.c version 99"),
    ];
    folder.write("rwkv-lm.bin", read_sample("rwkv-lm.bin"));
    for (name, at, cause) in cases {
        let mut bytes = read_sample(name);
        bytes[at] = 99;
        assert_refused(folder.config([folder.write(name, bytes)]).open(&world), &[name, cause]);
    }
    assert_refused(
        folder.open("long.bin", [shard(&[1]), vec![2, 0]].concat()),
        &["long.bin: has 1028 bytes"],
    );
    assert_refused(folder.open("alone.idx", read_sample("rwkv-lm.idx")), &["alone.idx: has no .bin file"]);
}
