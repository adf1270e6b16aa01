checkpoint parts:
    output: directory("parts")
    shell: "mkdir -p {output}/.inner; echo one > {output}/1.part; echo hidden > {output}/.inner/.note"


rule upper:
    input: "parts"
    output: "upper/{n}.txt"
    shell: "tr a-z A-Z < {input}/{wildcards.n}.part > {output}"


def uppers(wildcards):
    folder = checkpoints.parts.get().output[0]
    return expand("upper/{n}.txt", n=glob_wildcards(f"{folder}/{{n}}.part").n)


rule joined:
    input: uppers
    output: "results/joined.txt"
    shell: "cat {input} > {output}"
