//! CSV and TSV, as spreadsheets and people save them.

use burn_recurrent::data::{ChatTemplate, Tokenizer};

use super::{Folder, answers::records, assert_refused, byte_tokens, gzip, tokens, utf16};

const CLEAN: &str = "id,text,note\n1,\"Où, \"\"Anne\"\"?\",x\n2,\"two\nlines\",\n3,plain; short,y\n";

#[test]
fn a_table_gives_its_rows_however_it_is_saved() {
    let semicolons = "id;text;note\n1;\"Où, \"\"Anne\"\"?\";x\n2;\"two\nlines\";\n3;\"plain; short\";y\n";
    let tabs = "id\ttext\tnote\n1\tOù, \"Anne\"?\tx\n2\t\"two\nlines\"\t\n3\tplain; short\ty\n";
    let spaced = "id, text, note\n1, \"Où, \"\"Anne\"\"?\", x\n2, \"two\nlines\", \n3, plain; short, y\n";
    let forms: [(&str, Vec<u8>); 14] = [
        ("a.csv", CLEAN.into()),
        ("A.CSV", format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into()),
        ("a.csv", CLEAN.trim_end().replace('\n', "\r").into()),
        ("a.csv.gz", gzip(CLEAN)),
        ("a.csv.txt", CLEAN.into()),
        ("a.csv", semicolons.into()),
        ("a.csv", format!("sep=;\n{semicolons}").into()),
        ("a.tsv", tabs.into()),
        ("a.csv", utf16(&tabs.replace('\n', "\r\n"), u16::to_le_bytes)),
        ("a.csv", spaced.into()),
        ("a.csv", format!("Letters of 1814,,\n,,\n\n{CLEAN},,\n  \n\n").into()),
        ("a.csv", CLEAN.replace("id,text,note", "\"ID\",Text ,Note").into()),
        ("a.csv", CLEAN.replace("x\n", "x\n\nid,text,note\n").into()),
        ("a.csv", CLEAN.replace("note\n", "note,\n").replace("y\n", "y,,\n").into()),
    ];
    for (index, (name, bytes)) in forms.into_iter().enumerate() {
        let corpus = Folder::new().open(name, bytes).unwrap();
        assert_eq!(tokens(&corpus), byte_tokens(&["Où, \"Anne\"?", "two\nlines", "plain; short"]), "{index}");
    }
}

#[test]
fn rows_of_any_length_cross_the_reader_s_blocks() {
    let texts = Vec::from_iter((1..600).map(|length| "é,\"\n".repeat(length % 97 + length / 599 * 9000 + 1)));
    let rows = String::from_iter(texts.iter().map(|text| format!("\"{}\",1\r\n", text.replace('"', "\"\""))));
    assert!(tokens(&Folder::new().open("a.csv", format!("text,id\n{rows}")).unwrap()) == byte_tokens(&texts));
}

#[test]
fn a_tsv_without_quoting_keeps_its_quotes() {
    let corpus = Folder::new().open("a.tsv", "text\tid\n\"Yes,\" said Anne\t1\n").unwrap();
    assert_eq!(tokens(&corpus), byte_tokens(&["\"Yes,\" said Anne"]));
}

#[test]
fn a_table_holds_answers_and_conversations() {
    let folder = Folder::new();
    assert_eq!(
        records(&folder.open("a.csv", "Prompt,Answer\n2+2=, 4\n[1],2\n").unwrap()),
        ["$2+2=« 4$»", "$[1]«2$»"]
    );
    let template = ChatTemplate::new("{% for m in messages %}{{ m.content }};{% endfor %}").unwrap();
    let turns =
        r#"[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]"#.replace('"', "\"\"");
    let config =
        folder.config([folder.write("b.csv", format!("system,messages\nS,\"{turns}\"\n,\"{turns}\"\n"))]);
    let corpus = config.with_chat_template(template).open(&Tokenizer::bytes()).unwrap();
    assert_eq!(records(&corpus), ["S;Q;«A;»", "Q;«A;»"]);
}

#[test]
fn a_row_of_data_is_never_the_header() {
    for (table, names) in [
        ("id,kind,content\n1,image,a cat\n2,text,Dear diary\n3,image,a dog\n", "`id`, `kind`, `content`"),
        ("1,long\n2,another\n3,text\n4,last\n", "`1`, `long`"),
        (",kind\n0,text\n1,image\n", "``, `kind`"),
        ("kind\nimage\ntext\nvideo\n", "`kind`"),
        ("id,tags\n1,image;text;video\n2,none\n", "`id`, `tags`"),
        ("Title,,\nid,kind,content\n1,text,a\n2,image,b\n", "`Title`"),
    ] {
        assert_refused(Folder::new().open("a.csv", table), &["has no column `text`, only", names]);
    }
    let corpus = Folder::new().open("a.csv", "text,a,b\nx,prompt,answer\ny,Q,A\n").unwrap();
    assert_eq!(tokens(&corpus), byte_tokens(&["x", "y"]));
}

#[test]
fn a_bad_table_is_refused() {
    let folder = Folder::new();
    let cases: [(&[u8], &str); 9] = [
        (b"id,body\n1,a\n", "no column `text`, only `id`, `body`"),
        (b"text,text\na,b\n", "`text` twice"),
        (b"id,text\n1,a\n\n2,b, and more\n", "record 2 (line 4): has 3 cells, but the header has 2"),
        (b"id,text\n1,a\nb\n", "record 2 (line 3): has 1 cell"),
        (b"id,text\n1,\"never closed\n2,b\n", "record 1 (line 2): a cell begins with a quote"),
        (b"id,text\n1,\"cut \"\"short\"\"", "a cell begins with a quote"),
        (b"id,text\n1,\"Yes\" said Anne\n", "a cell begins with a quote"),
        (b"id,text\n1,caf\xe9\n", "`text` is not valid UTF-8"),
        (b"prompt,answer\nQ,A\nQ,\n", "record 2 (line 3): has nothing in `answer`"),
    ];
    for (bytes, cause) in cases {
        assert_refused(folder.open("a.csv", bytes), &["a.csv", cause]);
    }
    assert_refused(folder.open("a.csv", "prompt,answer\n"), &["a.csv: holds no text"]);
    let config = folder.config([folder.write("b.csv", CLEAN)]).with_text_field("absent");
    assert_refused(config.open(&Tokenizer::bytes()), &["no column `absent`, only `id`, `text`, `note`"]);
}
