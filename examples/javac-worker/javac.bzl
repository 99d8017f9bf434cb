"""A rule that compiles Java with the bot's JDK, in a persistent worker where the bot keeps one."""

def _jar(ctx):
    jar = ctx.actions.declare_file(ctx.label.name + ".jar")
    request = ctx.actions.args()
    request.add(jar)
    request.add(":".join([dep.path for dep in ctx.files.deps]) or ".")
    request.add_all(ctx.files.srcs)

    # What is in the flag file goes into each request. The other arguments start the worker.
    request.set_param_file_format("multiline")
    request.use_param_file("@%s", use_always = True)
    ctx.actions.run(
        executable = "java",
        arguments = ["-cp", ctx.file._worker.path, "JavacWorker", request],
        tools = [ctx.file._worker],
        inputs = ctx.files.srcs + ctx.files.deps,
        outputs = [jar],
        mnemonic = "Javac",
        execution_requirements = {"supports-workers": "1"},
    )
    return [DefaultInfo(files = depset([jar]))]

jar = rule(
    implementation = _jar,
    attrs = {
        "srcs": attr.label_list(allow_files = [".java"]),
        "deps": attr.label_list(allow_files = [".jar"]),
        "_worker": attr.label(default = "//:worker.jar", allow_single_file = True),
    },
)
