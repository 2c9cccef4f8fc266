# Included in llama.cpp's own project when the pinned release is compiled.

# Compiles the sources of `target` that match `pattern` as one file.
function(merge target name level pattern)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    set(text "")
    foreach(source IN LISTS sources)
        if(source MATCHES "\\.cpp$" AND source MATCHES "${pattern}" AND NOT source MATCHES "/merged/")
            get_filename_component(path "${source}" ABSOLUTE BASE_DIR "${folder}")
            string(APPEND text "#include \"${path}\"\n")
            list(REMOVE_ITEM sources "${source}")
        endif()
    endforeach()
    set(merged "${CMAKE_BINARY_DIR}/merged/${target}-${name}.cpp")
    file(CONFIGURE OUTPUT "${merged}" CONTENT "${text}" @ONLY)
    set_target_properties(${target} PROPERTIES SOURCES "${merged};${sources}" UNITY_BUILD OFF)
    set_source_files_properties("${merged}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS ${level})
endfunction()

# Nearly all of a token's time is spent in ggml's kernels, which keep -O3. Nearly all of the
# compiler's time goes to the rest: parsing the same headers for each of 150 files, and optimising
# code that runs once. So those files are merged, and optimised by how often they run.
function(compile_quickly)
    target_compile_options(ggml-base PRIVATE -O2)
    foreach(target mtmd cpp-httplib llama-ui)
        target_compile_options(${target} PRIVATE -Og)
    endforeach()

    merge(ggml-base cold -Og "(gguf|-opt|-meta)\\.cpp")

    # Sampling, the attention mask and the grammar each pass over many thousand items a token.
    merge(llama hot -O2 "^llama-(sampler|grammar|batch|kv-cache)\\.cpp")
    merge(llama warm -O1 "^(llama-(vocab|context|graph)|unicode)\\.cpp")
    # Some models' private functions share a name, so these cannot be one file.
    merge(llama models-a -Og "/models/[a-f]")
    merge(llama models-g -Og "/models/[g-l]")
    merge(llama models-m -Og "/models/")
    merge(llama cold -Og ".")

    merge(llama-common hot -O2 "^(sampling|ngram-map|peg-parser|trie|unicode)\\.cpp")
    merge(llama-common json -O1 "^json\\.cpp")
    merge(llama-common jinja -Og "jinja/")
    merge(llama-common parsers -Og "parsers/|^chat-")
    merge(llama-common chat -Og "^chat\\.cpp")
    merge(llama-common cold -Og ".")

    merge(server-context all -Og ".")
    merge(llama-server-impl all -Og ".")

    merge(mtmd pixels -O2 "^mtmd-(image|audio)\\.cpp")
    merge(mtmd models -Og "models/|^mtmd-(model|graph)\\.cpp")
endfunction()

# llama-server drafts for every slot at every load, which slows a crowd. With this variable set, it
# drafts only for a request that is alone.
function(draft_only_alone)
    file(READ "${CMAKE_SOURCE_DIR}/tools/server/server-context.cpp" text)
    string(REPLACE "= slot.get_n_draft_max();" [[= [&] {
        static const bool only_alone = getenv("GEARSHIFT_DRAFT_ALONE") != nullptr;
        const auto busy = std::count_if(
            slots.begin(), slots.end(), [](const server_slot & s) { return s.is_processing(); });
        return only_alone && busy > 1 ? 0 : slot.get_n_draft_max();
    }();]] text "${text}")
    set(patched "${CMAKE_BINARY_DIR}/patched/server-context.cpp")
    file(WRITE "${patched}.new" "${text}")
    configure_file("${patched}.new" "${patched}" COPYONLY) # An unchanged file keeps its time.
    get_target_property(sources server-context SOURCES)
    list(TRANSFORM sources REPLACE "^server-context\\.cpp$" "${patched}")
    set_target_properties(server-context PROPERTIES SOURCES "${sources}")
endfunction()

# ggml-cpu.c hands two operations to the kernels in this folder, which hand back what they cannot do.
function(use_own_kernels)
    set(hooks ggml_compute_forward_flash_attn_ext=gearshift_flash_attention llamafile_sgemm=gearshift_product)
    set_source_files_properties("${CMAKE_SOURCE_DIR}/ggml/src/ggml-cpu/ggml-cpu.c"
        TARGET_DIRECTORY ggml-cpu PROPERTIES COMPILE_DEFINITIONS "${hooks}")
    file(GLOB kernels "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.cpp")
    target_sources(ggml-cpu PRIVATE ${kernels})
endfunction()

cmake_language(DEFER CALL use_own_kernels)
cmake_language(DEFER CALL draft_only_alone)
cmake_language(DEFER CALL compile_quickly)
