add_executable(example-mlp mlp.c)
target_link_libraries(example-mlp PRIVATE ffnkit::ffnkit)
