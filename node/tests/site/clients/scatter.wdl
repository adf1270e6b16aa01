version 1.0

workflow pieces {
  input {
    File words
    String image
  }
  scatter (count in [2, 3]) {
    call cut { input: words = words, count = count, image = image }
  }
  call join { input: parts = flatten(cut.parts), image = image }
  output {
    Array[String] lines = join.lines
  }
}

task cut {
  input {
    File words
    Int count
    String image
  }
  command <<<
    for n in $(seq ~{count}); do echo "$(cat ~{words}) $n at $INTERTIE_SITE" > part-$n.txt; done
  >>>
  runtime {
    docker: image
    cpu: 2
    memory: "500 MB"
    time: "7m"
  }
  output {
    Array[File] parts = glob("part-*.txt")
  }
}

task join {
  input {
    Array[File] parts
    String image
  }
  command <<<
    sort ~{sep=" " parts}
  >>>
  runtime {
    docker: image
    cpu: 2
    memory: "500 MB"
  }
  output {
    Array[String] lines = read_lines(stdout())
  }
}
