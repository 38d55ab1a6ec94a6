# To use the model in a project of your own, add this folder with add_subdirectory, and link with relay_onnx.
# The library to load is then at RELAY_ONNX_MODEL.
cmake_minimum_required(VERSION 3.21)
project(relay_onnx C)

add_library(relay_onnx STATIC relay_onnx.c system.c)
target_compile_features(relay_onnx PRIVATE c_std_11)
target_include_directories(relay_onnx PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(relay_onnx PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(relay_onnx PROPERTIES POSITION_INDEPENDENT_CODE ON)

if(PROJECT_IS_TOP_LEVEL)
  add_executable(example example.c)
  target_link_libraries(example PRIVATE relay_onnx)
  # The example looks for the library, and that for any file of weights, beside itself.
  file(GLOB model_files "@LIBRARY@*")
  add_custom_command(TARGET example POST_BUILD VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different ${model_files} "$<TARGET_FILE_DIR:example>")
else()
  set(RELAY_ONNX_MODEL "${CMAKE_CURRENT_SOURCE_DIR}/@LIBRARY@" PARENT_SCOPE)
endif()
